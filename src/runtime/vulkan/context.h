// The open device.
#pragma once

#include <glad/vulkan.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>

#include "runtime/vulkan/description.h"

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

}  // namespace tegula::vulkan
