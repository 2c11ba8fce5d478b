// The memory of a call, and the memory that stays between calls.
#include <list>
#include <optional>

#include "runtime/staging.h"
#include "runtime/streams/stream_gpu.h"
#include "support/error.h"
#include "support/integers.h"

namespace tegula::streams {
namespace {

/// The device's memory for one call.
class CallMemory {
 public:
  CallMemory(const Artifact& artifact, const StreamGpu& gpu, Handle stream)
      : artifact_(artifact), gpu_(gpu), stream_(stream) {}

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
  const StreamGpu& gpu_;
  Handle stream_;
  std::list<StreamGpu::Memory> blocks_;
};

/// It is filled, read and freed in the default stream.
class Block final : public DeviceBlock {
 public:
  Block(const StreamGpu& gpu, size_t bytes, const void* source) : gpu_(gpu), bytes_(bytes) {
    const StreamGpu::Entered entered(gpu_, kName);
    memory_.emplace(gpu_, nullptr, bytes, kName);
    if (source != nullptr && bytes != 0)
      gpu_.check(gpu_.api.upload(address(), source, bytes, nullptr), kName, "copying to the device");
    gpu_.check(gpu_.api.synchronise(nullptr), kName, "copying to the device");
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() override {
    try {
      const StreamGpu::Entered entered(gpu_, kName);
      if (gpu_.has_used_other_streams()) gpu_.failed(gpu_.api.synchronise_device());
      memory_.reset();
    } catch (const Error&) {  // The driver has shut down, and the memory with it.
    }
  }

  uint64_t address() const override { return memory_.value().address(); }
  Device device() const override { return gpu_.device; }
  void read(void* to) const override {
    const StreamGpu::Entered entered(gpu_, kName);
    if (gpu_.has_used_other_streams()) gpu_.check(gpu_.api.synchronise_device(), kName, "waiting for the device");
    if (bytes_ != 0) gpu_.check(gpu_.api.download(to, address(), bytes_, nullptr), kName, "copying from the device");
    gpu_.check(gpu_.api.synchronise(nullptr), kName, "copying from the device");
  }

 private:
  static constexpr std::string_view kName = "to_device";

  const StreamGpu& gpu_;
  size_t bytes_;
  std::optional<StreamGpu::Memory> memory_;
};

}  // namespace

std::unique_ptr<DeviceBlock> StreamGpu::allocate(size_t bytes, const void* source) const {
  return std::make_unique<Block>(*this, bytes, source);
}

void StreamGpu::run(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments,
                    void* stream, const Allocator& allocator) const {
  const Entered entered(*this, artifact.name);
  CallMemory memory(artifact, *this, stream);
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
  module.run({.words = binding.words, .symbols = binding.symbols, .device = device.index, .stream = stream});
  if (staged) memory.download(arguments, binding.words);
}

}  // namespace tegula::streams
