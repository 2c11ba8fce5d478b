#pragma once

#include "runtime/vulkan/context.h"
#include "support/artifact.h"

namespace tegula::vulkan {

/// A buffer with memory of its own.
class Memory {
 public:
  static constexpr uint64_t kAlignment = Artifact::kWorkspaceAlignment;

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

}  // namespace tegula::vulkan
