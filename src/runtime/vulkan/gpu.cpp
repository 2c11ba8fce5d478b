#include "runtime/vulkan/gpu.h"

#include "runtime/stopwatch.h"
#include "runtime/vulkan/batch.h"
#include "runtime/vulkan/launch.h"

namespace tegula::vulkan {
namespace {

class Block final : public DeviceBlock {
 public:
  Block(size_t bytes, const void* source) : bytes_(bytes), memory_(bytes, Memory::Place::Device) {
    if (source == nullptr) return;
    Batch batch;
    batch.upload(memory_, address(), source, bytes);
    batch.finish();
  }

  uint64_t address() const override { return memory_.address(); }
  Device device() const override { return {Device::Kind::Vulkan}; }
  void read(void* to) const override {
    Batch batch;
    batch.download(to, memory_, address(), bytes_);
    batch.finish();
  }

 private:
  size_t bytes_;
  Memory memory_;
};

/// A call's stream is its Batch.
class OnlyGpu final : public Gpu {
 public:
  OnlyGpu() { device = {Device::Kind::Vulkan}; }

  std::string name() const override { return description().name; }
  std::string compiler() const override { return description().identity; }
  std::string compile(const Artifact& artifact, const std::string& /*architecture*/,
                      const std::vector<std::string>& /*flags*/, Report& /*report*/) const override {
    return compile_pipelines(artifact);
  }
  std::unique_ptr<Module> load(const Artifact& artifact, std::string binary) const override {
    return load_pipelines(artifact, binary);
  }
  std::unique_ptr<DeviceBlock> allocate(size_t bytes, const void* source) const override {
    return std::make_unique<Block>(bytes, source);
  }
  void run(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments,
           void* /*stream*/, const Allocator& /*allocator*/) const override {
    run_on_gpu(module, artifact, std::move(binding), arguments);
  }
  void wait(void* stream, std::string_view /*kernel*/) const override { static_cast<Batch*>(stream)->finish(); }
  std::vector<double> time(void* stream, int count, const std::function<void()>& work) const override {
    wait(stream, {});
    return time_on_host(count, [&] {
      work();
      wait(stream, {});
    });
  }
};

}  // namespace

const Gpu& gpu() {
  Context::get();
  static const auto* const only = new OnlyGpu;
  return *only;
}

const Description& description() { return Context::get().description; }

bool has_hardware() try { return !description().is_software; } catch (const UnsupportedError&) {
  return false;
}

}  // namespace tegula::vulkan
