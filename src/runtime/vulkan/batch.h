#pragma once

#include <functional>
#include <list>

#include "runtime/vulkan/memory.h"

namespace tegula::vulkan {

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
