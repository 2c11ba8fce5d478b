#include "runtime/metal/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/binding.h"
#include "runtime/metal/assertions.h"
#include "runtime/metal/objective_c.h"
#include "support/environment.h"
#include "support/error.h"

namespace tegula::metal {
namespace {

// MTLGPUFamily and MTLLanguageVersion.
constexpr int64_t kFamilyOfGuests = 1005;
constexpr int64_t kFamilyOfM1 = 1007;
constexpr int64_t kFamilyOfM5 = 1010;
constexpr uint64_t kLanguage3 = 3 << 16;
constexpr uint64_t kLanguage4 = 4 << 16;
constexpr Triple kFirstSystem{13, 0, 0};
constexpr Triple kFirstSystemOfGuests{15, 0, 0};
constexpr Triple kFirstSystemWithTensors{26, 2, 0};

UnsupportedError no_device(std::string_view reason) {
  return UnsupportedError({}, "no Metal device: {}", reason).hint("simulate=True runs the kernel on the host");
}

/// TEGULA_METAL_LIBRARY names one library that stands in for all of the system's, for tests.
SharedLibrary open(const char* path) {
  SharedLibrary library(environment("TEGULA_METAL_LIBRARY", path));
  if (!library) throw no_device(text("it needs macOS, and {}", library.failure()));
  return library;
}

struct Gpu {
  ObjectiveC objc{open("/usr/lib/libobjc.A.dylib")};
  /// Without it, a process that has no window gets no default device.
  SharedLibrary graphics = open("/System/Library/Frameworks/CoreGraphics.framework/CoreGraphics");
  SharedLibrary framework = open("/System/Library/Frameworks/Metal.framework/Metal");
  Object device = framework.get<Object (*)()>("MTLCreateSystemDefaultDevice")();
  Object queue = nullptr;
  pid_t process = getpid();

  Gpu() {
    // A virtual machine's GPU is its host's, an M1 or later, but claims an older family.
    const bool is_guest = device != nullptr && name().starts_with("Apple Paravirtual");
    if (device == nullptr || !has_family(is_guest ? kFamilyOfGuests : kFamilyOfM1))
      throw no_device("it needs an M1 or later");
    if (is_guest && !has_system(kFirstSystemOfGuests)) throw no_device("a virtual machine needs macOS 15 or later");
    if (!has_system(kFirstSystem)) throw no_device("it needs macOS 13 or later");
    queue = objc.send(device, "newCommandQueue");
    if (queue == nullptr) throw no_device("it gave no command queue");
  }

  /// It lasts to the end of the process, as modules may.
  static const Gpu& get() {
    static const Gpu* const gpu = new Gpu;
    gpu->check_process();
    return *gpu;
  }

  void check_process() const {
    if (getpid() == process) return;
    throw UnsupportedError({}, "Metal cannot be used after a fork from a process that had used it")
        .hint("start workers with multiprocessing's \"spawn\" method, or use target=\"cpu\"");
  }

  std::string name() const {
    const Owned pool = objc.pool();
    return objc.text_of(objc.send(device, "name"));
  }
  bool has_family(int64_t family) const { return objc.send<bool>(device, "supportsFamily:", family); }
  bool has_system(Triple version) const {
    const Owned pool = objc.pool();
    return objc.send<bool>(objc.send(objc.class_named("NSProcessInfo"), "processInfo"),
                           "isOperatingSystemAtLeastVersion:", version);
  }
  std::string describe(Object error) const {
    return error == nullptr ? "no reason given" : objc.text_of(objc.send(error, "localizedDescription"));
  }
};

/// A stretch of the host's memory and its copy. Tensors that meet share one, so that they still see each other.
struct Staged {
  ByteRange range;
  std::vector<size_t> slots;  ///< The arguments that lie in it.
  Owned buffer;
  char* contents = nullptr;
};

class MetalModule final : public Module {
 public:
  explicit MetalModule(const Artifact& artifact) : artifact_(artifact) {
    const Owned pool = objc_.pool();
    const Owned library = compile();
    for (const Artifact::Launch& launch : artifact.launches) {
      const Owned function = objc_.own(objc_.send(library.get(), "newFunctionWithName:", objc_.string(launch.entry)));
      Object error = nullptr;
      const Owned pipeline =
          function
              ? objc_.own(objc_.send(gpu_.device, "newComputePipelineStateWithFunction:error:", function.get(), &error))
              : Owned();
      if (!pipeline) throw Error({}, "Metal cannot load `{}`: {}", launch.entry, gpu_.describe(error));
      const auto most = objc_.send<uint64_t>(pipeline.get(), "maxTotalThreadsPerThreadgroup");
      if (most < launch.threads) {
        throw UnsupportedError({}, "`{}` has {} threads in a block, but this GPU can run it with only {}",
                               artifact.name, launch.threads, most)
            .hint("use fewer threads or smaller tiles");
      }
      pipelines_.push_back(pipeline);
    }
  }

  void run(const Call& call) override {
    gpu_.check_process();
    const Owned pool = objc_.pool();
    const size_t first_workspace = call.words.size() - artifact_.workspaces.size();
    const auto range_of = [&](size_t slot) {
      const bool is_workspace = slot >= first_workspace;
      if (!is_workspace && (slot >= artifact_.parameters.size() || !artifact_.parameters[slot].is_tensor))
        return std::optional<ByteRange>();
      if (!is_workspace && artifact_.parameters[slot].unused) return std::optional(ByteRange());
      Argument tensor = tensor_for(
          is_workspace ? artifact_.workspaces[slot - first_workspace] : artifact_.parameters[slot], call.symbols);
      tensor.address = call.words[slot];
      return std::optional(tensor.span());
    };
    std::vector<std::optional<ByteRange>> ranges;
    for (size_t slot = 0; slot < call.words.size(); ++slot) ranges.push_back(range_of(slot));
    const std::vector<Staged> copies = stage(ranges);

    const auto copy_all = [&](bool back) {
      for (const Staged& copy : copies) {
        for (const size_t slot : copy.slots) {
          const ByteRange own = ranges[slot].value();
          const bool is_parameter = slot < first_workspace;
          const bool is_flag = slot + 1 == ranges.size() && !artifact_.messages.empty();
          const bool travels = is_parameter ? !back || artifact_.parameters[slot].written : is_flag;
          if (!travels || own.first == own.last) continue;
          char* const host = std::bit_cast<char*>(own.first);
          char* const device = copy.contents + (own.first - copy.range.first);
          std::memcpy(back ? host : device, back ? device : host, own.last - own.first);
        }
      }
    };
    copy_all(false);
    launch(call, ranges, copies);
    copy_all(true);
  }

 private:
  Owned compile() const {
    // The default language follows the SDK that the program was linked with, and the default mathematics has no Inf.
    const Owned options = objc_.own(objc_.send(objc_.class_named("MTLCompileOptions"), "new"));
    objc_.send<void>(options.get(), "setLanguageVersion:", artifact_.target == "metal4" ? kLanguage4 : kLanguage3);
    if (objc_.send<bool>(options.get(), "respondsToSelector:", objc_.selector("setMathMode:"))) {
      objc_.send<void>(options.get(), "setMathMode:", int64_t{0});
    } else {
      objc_.send<void>(options.get(), "setFastMathEnabled:", false);
    }
    Object error = nullptr;
    Owned library = objc_.own(objc_.send(
        gpu_.device, "newLibraryWithSource:options:error:", objc_.string(artifact_.source), options.get(), &error));
    if (!library) throw Error({}, "Metal could not compile `{}`:\n{}", artifact_.name, gpu_.describe(error));
    return library;
  }

  std::vector<Staged> stage(const std::vector<std::optional<ByteRange>>& ranges) const {
    std::vector<Staged> each;
    for (size_t slot = 0; slot < ranges.size(); ++slot) {
      if (const auto& range = ranges[slot]) each.push_back({*range, {slot}});
    }
    std::ranges::sort(each, {}, [](const Staged& one) { return one.range.first; });
    std::vector<Staged> copies;
    for (const Staged& one : each) {
      if (copies.empty() || one.range.first >= copies.back().range.last) {
        copies.push_back(one);
      } else {
        copies.back().range.last = std::max(copies.back().range.last, one.range.last);
        copies.back().slots.push_back(one.slots.front());
      }
    }
    for (Staged& copy : copies) {
      // Tensors that share a buffer keep their alignment. An atomic on a last narrow element touches the padding.
      if (copy.slots.size() > 1) copy.range.first -= copy.range.first % uint64_t{Artifact::kAssumedAlignment};
      const uint64_t bytes = copy.range.last - copy.range.first + uint64_t{Artifact::kAssumedAlignment};
      copy.buffer = objc_.own(objc_.send(gpu_.device, "newBufferWithLength:options:", bytes, uint64_t{0}));
      if (!copy.buffer) throw UnsupportedError({}, "{}(): the GPU has no room for {} bytes", artifact_.name, bytes);
      copy.contents = objc_.send<char*>(copy.buffer.get(), "contents");
    }
    return copies;
  }

  void launch(const Call& call, const std::vector<std::optional<ByteRange>>& ranges,
              const std::vector<Staged>& copies) const {
    Object commands = objc_.send(gpu_.queue, "commandBuffer");
    Object encoder = commands == nullptr ? nullptr : objc_.send(commands, "computeCommandEncoder");
    if (encoder == nullptr) throw Error({}, "{}(): Metal gave no command encoder", artifact_.name);
    for (uint64_t slot = 0; slot < ranges.size(); ++slot) {
      if (!ranges[slot])
        objc_.send<void>(encoder, "setBytes:length:atIndex:", &call.words[slot], sizeof(uint64_t), slot);
    }
    for (const Staged& copy : copies) {
      for (const uint64_t slot : copy.slots) {
        objc_.send<void>(encoder, "setBuffer:offset:atIndex:", copy.buffer.get(), call.words[slot] - copy.range.first,
                         slot);
      }
    }
    // The encoder runs its dispatches one after the other.
    for (size_t index = 0; index < pipelines_.size(); ++index) {
      const Artifact::Launch& plan = artifact_.launches[index];
      const int64_t blocks = plan.blocks.evaluate(call.symbols);
      if (blocks <= 0) continue;
      objc_.send<void>(encoder, "setComputePipelineState:", pipelines_[index].get());
      objc_.send<void>(encoder,
                       "dispatchThreadgroups:threadsPerThreadgroup:", Triple{static_cast<uint64_t>(blocks), 1, 1},
                       Triple{static_cast<uint64_t>(plan.threads), 1, 1});
    }
    objc_.send<void>(encoder, "endEncoding");
    objc_.send<void>(commands, "commit");
    objc_.send<void>(commands, "waitUntilCompleted");
    if (Object error = objc_.send(commands, "error")) {
      throw Error({}, "{}(): the kernel failed on the GPU: {}", artifact_.name, gpu_.describe(error));
    }
  }

  const Gpu& gpu_ = Gpu::get();
  const ObjectiveC& objc_ = gpu_.objc;
  Artifact artifact_;
  std::vector<Owned> pipelines_;
};

}  // namespace

bool present() {
  try {
    Gpu::get();
    return true;
  } catch (const UnsupportedError&) {
    return false;
  }
}

std::string device_name() { return Gpu::get().name(); }

std::string tensors_obstacle() {
  const Gpu& gpu = Gpu::get();
  if (!gpu.has_family(kFamilyOfM5)) return text("the {} is older than the M5", device_name());
  return gpu.has_system(kFirstSystemWithTensors) ? "" : "the system is older than macOS 26.2";
}

std::unique_ptr<Module> load(const Artifact& artifact) {
  return with_assertions(artifact, std::make_unique<MetalModule>(artifact));
}

}  // namespace tegula::metal
