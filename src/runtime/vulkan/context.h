// The open device, its memory and its commands.
#pragma once

#include <glad/vulkan.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <mutex>

#include "runtime/vulkan/gpu.h"

namespace tegula::vulkan {

/// What one batch at a time records and waits with. Making these takes longer than a small kernel does.
struct Recorder {
  VkCommandPool pool = nullptr;
  VkCommandBuffer commands = nullptr;
  VkFence fence = nullptr;
};

/// It is never closed: drivers dislike being shut down while a process exits.
struct Context {
  /// An execution mode for floats of one width, and the capability that has it.
  struct FloatMode {
    uint32_t capability, mode, bits;
  };

  static Context& get();

  /// Throws unless `result` is success.
  void check(VkResult result, std::string_view action) const;

  /// Whether this process was forked from the one that opened it, which leaves it unusable.
  bool is_inherited() const { return getpid() != owner; }

  pid_t owner = getpid();
  GladVulkanContext api{};
  VkDevice device = nullptr;
  uint32_t family = 0;
  VkQueue queue = nullptr;
  std::mutex mutex;  ///< For the queue and the idle pools.
  std::vector<Recorder> idle_pools;
  VkPipelineLayout layout = nullptr;  ///< Of every pipeline: PushConstants alone.
  VkPhysicalDeviceMemoryProperties memory{};
  uint32_t most_groups = 0;
  uint64_t most_bytes = 0;  ///< Of one allocation.
  uint32_t most_allocations = 0;
  std::atomic<uint32_t> allocations = 0;
  bool sets_subgroup_size = false;
  /// For each SPIR-V capability that the device lacks, the name of its feature.
  std::map<uint32_t, std::string> missing;
  std::vector<FloatMode> float_modes;  ///< Those that it may be asked for.
  Description description;
};

/// A buffer with memory of its own.
class Memory {
 public:
  static constexpr uint64_t kAlignment = 256;

  enum class Place : uint8_t { Device, Host };

  Memory(size_t bytes, Place place);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() { release(); }

  /// As shaders see it, aligned to kAlignment.
  uint64_t address() const { return base_ + skipped_; }
  size_t bytes() const { return bytes_; }
  bool holds(uint64_t at) const { return at - address() < bytes_; }
  /// Place::Host only.
  char* data() const { return mapped_ + skipped_; }
  VkBuffer buffer() const { return buffer_; }
  VkDeviceSize offset_of(uint64_t at) const { return at - base_; }

 private:
  void allocate(Place place);
  void release();

  Context& context_ = Context::get();
  size_t bytes_;
  VkBuffer buffer_ = nullptr;
  VkDeviceMemory memory_ = nullptr;
  uint64_t base_ = 0;
  uint64_t skipped_ = 0;
  char* mapped_ = nullptr;
};

/// Commands that run in order, each seeing the writes of those before it.
class Batch {
 public:
  Batch();
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  /// Where to record the next command, which runs in this stage.
  VkCommandBuffer next(VkPipelineStageFlags stage);
  /// Memory that lives as long as the batch.
  const Memory& allocate(size_t bytes, Memory::Place place) { return memories_.emplace_back(bytes, place); }
  void upload(const Memory& to, uint64_t address, const void* from, size_t bytes);
  /// The bytes arrive in `finish`.
  void download(void* to, const Memory& from, uint64_t address, size_t bytes);
  void when_finished(std::function<void()> action) { actions_.push_back(std::move(action)); }
  /// Runs the commands so far, and waits.
  void finish();

  /// The log that the launches since the last `finish` write their messages to; null if none has any.
  const Memory* log = nullptr;
  /// The last arguments that did not fit in the push constants, for a launch that is repeated.
  const Memory* arguments = nullptr;

 private:
  void order(VkPipelineStageFlags later);

  Context& context_ = Context::get();
  Recorder recorder_;
  bool recording_ = false;
  std::list<Memory> memories_;
  std::vector<std::function<void()>> actions_;
};

}  // namespace tegula::vulkan
