#include "runtime/cuda/launch.h"

#include <algorithm>
#include <atomic>
#include <list>

#include "runtime/cuda/card.h"
#include "runtime/staging.h"
#include "support/error.h"
#include "support/integers.h"

namespace tegula::cuda {
namespace {

constexpr size_t kMostMapAxes = 5;

/// The default stream does not wait for those that were made non-blocking, as PyTorch's are.
std::atomic<bool> used_other_streams = false;

MapElement map_element(int bytes) {
  switch (bytes) {
    case 1: return MapElement::Bytes1;
    case 2: return MapElement::Bytes2;
    case 4: return MapElement::Bytes4;
    case 8: return MapElement::Bytes8;
    default: internal_error(text("a tensor map has elements of {} bytes", bytes));
  }
}

MapSwizzle map_swizzle(int bytes) {
  switch (bytes) {
    case 0: return MapSwizzle::None;
    case 32: return MapSwizzle::Bytes32;
    case 64: return MapSwizzle::Bytes64;
    case 128: return MapSwizzle::Bytes128;
    default: internal_error(text("a tensor map has a swizzle of {} bytes", bytes));
  }
}

class CubinModule final : public Module {
 public:
  CubinModule(const Artifact& artifact, std::string cubin)
      : name_(artifact.name),
        launches_(artifact.launches),
        parameter_count_(artifact.parameters.size()),
        size_count_(std::ranges::count_if(artifact.symbols, [](const auto& symbol) { return symbol.parameter < 0; })),
        cubin_(std::move(cubin)),
        loaded_(Card::count()) {}

  void run(const Call& call) override {
    Card& gpu = Card::get(call.device);
    Loaded& loaded = loaded_[call.device];
    std::call_once(loaded.once, [&] { load(gpu, loaded); });
    for (size_t index = 0; index < launches_.size(); ++index)
      launch(gpu, launches_[index], loaded.entries[index], call);
  }

 private:
  struct Entry {
    Handle function = nullptr;
    int64_t resident_blocks = 0;  ///< How many the device runs at once; only if the launch needs to know.
    std::vector<LaunchAttribute> attributes;
  };
  struct Loaded {
    std::once_flag once;
    std::vector<Entry> entries;
  };

  void load(Card& gpu, Loaded& loaded) const {
    Handle module = gpu.module_of(cubin_, name_);
    loaded.entries.clear();
    for (const Artifact::Launch& launch : launches_) {
      Entry& entry = loaded.entries.emplace_back();
      gpu.check(gpu.api.function(&entry.function, module, launch.entry.c_str()), name_, "finding the entry point");
      gpu.check(gpu.api.set_function_attribute(entry.function, FunctionAttribute::DynamicSharedBytes,
                                               static_cast<int>(launch.shared_bytes)),
                name_, text("asking for {} bytes of shared memory", launch.shared_bytes));
      if (launch.persistent || launch.cooperative) entry.resident_blocks = resident_blocks(gpu, launch, entry.function);
      using Kind = LaunchAttribute::Kind;
      if (launch.cooperative) entry.attributes.push_back({Kind::Cooperative, {1}});
      // Blocks that must all be resident cannot start beside another launch's.
      if (launch.starts_early && !launch.cooperative) entry.attributes.push_back({Kind::StartsEarly, {1}});
      if (const unsigned blocks = launch.cluster_blocks; blocks > 0) {
        entry.attributes.push_back({Kind::ClusterShape, {blocks, 1, 1}});
        gpu.check(gpu.api.set_function_attribute(entry.function, FunctionAttribute::AllowsLargeClusters, 1), name_,
                  "allowing clusters of more than 8 blocks");
      }
    }
  }

  int64_t resident_blocks(const Card& gpu, const Artifact::Launch& launch, Handle function) const {
    int count = 0;
    gpu.check(gpu.api.blocks_per_processor(&count, function, launch.threads, launch.shared_bytes), name_,
              "measuring the occupancy");
    if (count <= 0) {
      throw UnsupportedError({}, "{}(): cuda:{} cannot hold a block of {} threads and {} bytes of shared memory", name_,
                             gpu.index, launch.threads, launch.shared_bytes);
    }
    return int64_t{count} * gpu.processors;
  }

  void launch(Card& gpu, const Artifact::Launch& launch, const Entry& entry, const Call& call) const {
    int64_t blocks = launch.blocks.evaluate(call.symbols);
    if (blocks <= 0) return;
    if (launch.persistent) blocks = std::min(blocks, entry.resident_blocks);
    if (launch.cooperative && blocks > entry.resident_blocks) {
      throw UnsupportedError({}, "{}(): its {} blocks wait for each other, but cuda:{} runs only {} at once", name_,
                             blocks, gpu.index, entry.resident_blocks)
          .hint("launch fewer blocks, and loop over the work with T.Persistent");
    }

    std::vector<EncodedTensorMap> maps(launch.tensor_maps.size());
    std::vector<void*> arguments;
    arguments.reserve(call.words.size() + maps.size());
    for (const uint64_t& word : call.words) arguments.push_back(const_cast<uint64_t*>(&word));
    for (size_t index = 0; index < maps.size(); ++index) {
      encode(gpu, launch.tensor_maps[index], call, maps[index]);
      arguments.push_back(&maps[index]);
    }
    LaunchConfig config{.grid = {static_cast<unsigned>(blocks), 1, 1},
                        .block = {static_cast<unsigned>(launch.threads), 1, 1},
                        .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                        .stream = call.stream,
                        .attributes = entry.attributes.data(),
                        .attribute_count = static_cast<unsigned>(entry.attributes.size())};
    Result result = gpu.api.launch(&config, entry.function, arguments.data(), nullptr);
    // A stream or a context may have only some of the processors. Any number of persistent blocks will do the work.
    while (result == kCooperativeLaunchTooLarge && launch.persistent && config.grid[0] > 1) {
      config.grid[0] -= ceil_divide(config.grid[0], 16);
      result = gpu.api.launch(&config, entry.function, arguments.data(), nullptr);
    }
    gpu.check(result, name_, "the launch");
    gpu.note_launch(name_);
    if (call.stream != nullptr) used_other_streams.store(true, std::memory_order_relaxed);
  }

  /// The driver lists axes innermost first, and leaves out the stride of that one.
  void encode(const Card& gpu, const Artifact::TensorMap& map, const Call& call, EncodedTensorMap& encoded) const {
    const size_t rank = map.shape.size();
    if (rank > kMostMapAxes) internal_error(text("a tensor map has {} axes", rank));
    std::array<uint64_t, kMostMapAxes> extents{};
    std::array<uint64_t, kMostMapAxes> strides{};
    std::array<uint32_t, kMostMapAxes> box{};
    constexpr std::array<uint32_t, kMostMapAxes> kSteps{1, 1, 1, 1, 1};
    for (size_t place = 0; place < rank; ++place) {
      const size_t axis = rank - 1 - place;
      extents[place] = map.shape[axis].evaluate(call.symbols);
      box[place] = map.box[axis];
      if (place > 0) strides[place - 1] = map.strides[axis].evaluate(call.symbols) * map.element_bytes;
    }
    const uint64_t address = call.words[map.tensor + (map.tensor < parameter_count_ ? 0 : size_count_)];
    gpu.check(gpu.api.encode_tensor_map(&encoded, map_element(map.element_bytes), rank, host_pointer(address),
                                        extents.data(), strides.data(), box.data(), kSteps.data(), MapInterleave::None,
                                        map_swizzle(map.swizzle_bytes), MapPromotion::Bytes128, MapFill::Zero),
              name_, "encoding a tensor map");
  }

  std::string name_;
  std::vector<Artifact::Launch> launches_;
  size_t parameter_count_;
  size_t size_count_;
  std::string cubin_;
  std::vector<Loaded> loaded_;  ///< For each device.
};

/// The device's memory for one call.
class CallMemory {
 public:
  CallMemory(const Artifact& artifact, Card& gpu, Handle stream) : artifact_(artifact), gpu_(gpu), stream_(stream) {}

  Address allocate(size_t bytes) { return blocks_.emplace_back(gpu_, stream_, bytes, artifact_.name).address(); }

  void upload(std::span<const Argument> arguments, std::span<uint64_t> words) {
    stage_in(arguments, words, [&](const ByteRange& range) {
      const uint64_t bytes = range.last - range.first;
      const uint64_t skew = range.first % kStagingAlignment;
      const Address copy = allocate(skew + bytes) + skew;
      gpu_.check(gpu_.api.upload(copy, host_pointer(range.first), bytes, stream_), artifact_.name,
                 "copying to the device");
      return copy;
    });
  }

  /// Waits for the kernel, and copies back what it may have written.
  void download(std::span<const Argument> arguments, std::span<const uint64_t> words) {
    gpu_.check(gpu_.api.synchronise(stream_), artifact_.name, "the kernel");
    stage_out(artifact_, arguments, words, [&](const ByteRange& range, Address copy) {
      gpu_.check(gpu_.api.download(host_pointer(range.first), copy, range.last - range.first, stream_), artifact_.name,
                 "copying from the device");
    });
    gpu_.check(gpu_.api.synchronise(stream_), artifact_.name, "copying from the device");
  }

 private:
  const Artifact& artifact_;
  Card& gpu_;
  Handle stream_;
  std::list<DeviceMemory> blocks_;
};

/// It is filled, read and freed in the default stream.
class Block final : public DeviceBlock {
 public:
  Block(Card& gpu, size_t bytes, const void* source) : gpu_(gpu), bytes_(bytes) {
    const CurrentContext context(gpu_, kName);
    memory_.emplace(gpu_, nullptr, bytes, kName);
    if (source != nullptr && bytes != 0)
      gpu_.check(gpu_.api.upload(address(), source, bytes, nullptr), kName, "copying to the device");
    gpu_.check(gpu_.api.synchronise(nullptr), kName, "copying to the device");
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() override {
    try {
      const CurrentContext context(gpu_, kName);
      if (used_other_streams) gpu_.api.synchronise_context();
      memory_.reset();
    } catch (const Error&) {  // The driver has shut down, and the memory with it.
    }
  }

  uint64_t address() const override { return memory_.value().address(); }
  Device device() const override { return {Device::Kind::Cuda, gpu_.index}; }
  void read(void* to) const override {
    const CurrentContext context(gpu_, kName);
    if (used_other_streams) gpu_.check(gpu_.api.synchronise_context(), kName, "waiting for the device");
    if (bytes_ != 0) gpu_.check(gpu_.api.download(to, address(), bytes_, nullptr), kName, "copying from the device");
    gpu_.check(gpu_.api.synchronise(nullptr), kName, "copying from the device");
  }

 private:
  static constexpr std::string_view kName = "to_device";

  Card& gpu_;
  size_t bytes_;
  std::optional<DeviceMemory> memory_;
};

}  // namespace

std::unique_ptr<DeviceBlock> make_block(Card& gpu, size_t bytes, const void* source) {
  return std::make_unique<Block>(gpu, bytes, source);
}

std::unique_ptr<Module> load_cubin(const Artifact& artifact, std::string cubin) {
  return std::make_unique<CubinModule>(artifact, std::move(cubin));
}

void run_on_gpu(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments,
                Card& gpu, void* stream, const Allocator& allocator) {
  const CurrentContext context(gpu, artifact.name);
  CallMemory memory(artifact, gpu, stream);
  const bool staged = binding.device.kind == Device::Kind::Host;
  if (staged) memory.upload(arguments, binding.words);
  // One allocation holds all the workspaces, since each takes the host about as long as a launch.
  size_t bytes = 0;
  for (const Artifact::Parameter& workspace : artifact.workspaces) {
    binding.words.push_back(bytes);
    bytes += round_up(tensor_for(workspace, binding.symbols).span().last, Artifact::kWorkspaceAlignment);
  }
  if (const size_t count = artifact.workspaces.size(); count > 0) {
    const Address start = allocator ? allocator(bytes) : memory.allocate(bytes);
    for (uint64_t& word : std::span(binding.words).last(count)) word += start;
  }
  module.run({.words = binding.words, .symbols = binding.symbols, .device = gpu.index, .stream = stream});
  if (staged) memory.download(arguments, binding.words);
}

}  // namespace tegula::cuda
