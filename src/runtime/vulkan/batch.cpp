#include "runtime/vulkan/batch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/staging.h"
#include "support/error.h"

namespace tegula::vulkan {

Batch::Batch() {
  {
    const std::scoped_lock lock(context_.mutex);
    if (!context_.idle_pools.empty()) {
      recorder_ = context_.idle_pools.back();
      context_.idle_pools.pop_back();
      return;
    }
  }
  const GladVulkanContext& api = context_.api;
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .queueFamilyIndex = context_.family};
  context_.check(api.CreateCommandPool(context_.device, &pool, nullptr, &recorder_.pool), "making a command pool");
  const VkCommandBufferAllocateInfo commands{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = recorder_.pool, .commandBufferCount = 1};
  context_.check(api.AllocateCommandBuffers(context_.device, &commands, &recorder_.commands),
                 "making a command buffer");
  const VkFenceCreateInfo fence{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  context_.check(api.CreateFence(context_.device, &fence, nullptr, &recorder_.fence), "making a fence");
}

Batch::~Batch() {
  if (recording_) context_.api.ResetCommandPool(context_.device, recorder_.pool, 0);
  const std::scoped_lock lock(context_.mutex);
  context_.idle_pools.push_back(recorder_);
}

void Batch::order(VkPipelineStageFlags later) {
  constexpr VkPipelineStageFlags kEarlier = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_MEMORY_WRITE_BIT,
                                VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
  context_.api.CmdPipelineBarrier(recorder_.commands, kEarlier, later, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

VkCommandBuffer Batch::next(VkPipelineStageFlags stage) {
  if (!std::exchange(recording_, true)) {
    const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                         .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    context_.check(context_.api.BeginCommandBuffer(recorder_.commands, &begin), "recording commands");
  }
  order(stage);
  return recorder_.commands;
}

void Batch::upload(const Memory& to, uint64_t address, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const Memory& staging = allocate(bytes, Memory::Place::Host);
  std::memcpy(staging.data(), from, bytes);
  const VkBufferCopy copy{staging.offset_of(staging.address()), to.offset_of(address), bytes};
  context_.api.CmdCopyBuffer(next(VK_PIPELINE_STAGE_TRANSFER_BIT), staging.buffer(), to.buffer(), 1, &copy);
}

void Batch::download(void* to, const Memory& from, uint64_t address, size_t bytes) {
  if (bytes == 0) return;
  const Memory& staging = allocate(bytes, Memory::Place::Host);
  const VkBufferCopy copy{from.offset_of(address), staging.offset_of(staging.address()), bytes};
  context_.api.CmdCopyBuffer(next(VK_PIPELINE_STAGE_TRANSFER_BIT), from.buffer(), staging.buffer(), 1, &copy);
  when_finished([=, &staging] { std::memcpy(to, staging.data(), bytes); });
}

void Batch::finish() {
  if (!recording_) return;
  const GladVulkanContext& api = context_.api;
  order(VK_PIPELINE_STAGE_HOST_BIT);
  context_.check(api.EndCommandBuffer(recorder_.commands), "recording commands");
  {
    const VkSubmitInfo submission{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &recorder_.commands};
    const std::scoped_lock lock(context_.mutex);
    context_.check(api.QueueSubmit(context_.queue, 1, &submission, recorder_.fence), "submitting commands");
  }
  context_.check(api.WaitForFences(context_.device, 1, &recorder_.fence, VK_TRUE, UINT64_MAX), "running a kernel");
  context_.check(api.ResetFences(context_.device, 1, &recorder_.fence), "resetting a fence");
  context_.check(api.ResetCommandPool(context_.device, recorder_.pool, 0), "resetting a command pool");
  recording_ = false;
  log = nullptr;
  for (const auto& action : std::exchange(actions_, {})) action();
}

}  // namespace tegula::vulkan
