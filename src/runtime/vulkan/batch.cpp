#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "runtime/staging.h"
#include "runtime/vulkan/context.h"
#include "support/error.h"

namespace tegula::vulkan {
namespace {

/// The other properties need features that may be off.
constexpr VkMemoryPropertyFlags kPlainMemory =
    VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
    VK_MEMORY_PROPERTY_HOST_CACHED_BIT;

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

}  // namespace

Memory::Memory(size_t bytes, Place place) : bytes_(bytes) {
  try {
    allocate(place);
  } catch (const Error&) {
    release();
    throw;
  }
}

void Memory::allocate(Place place) {
  const GladVulkanContext& api = context_.api;
  const std::string action = text("allocating {} bytes", bytes_);
  // The room to align the start, and for an atomic on the word that holds the last byte.
  constexpr uint64_t kSpare = kAlignment + sizeof(uint32_t);
  const std::string& name = context_.description.name;
  if (++context_.allocations > context_.most_allocations)
    throw UnsupportedError({}, "{} allows only {} arrays at a time", name, context_.most_allocations);
  if (bytes_ > context_.most_bytes - kSpare) {
    throw UnsupportedError({}, "an array has {} bytes, but {} allows only {}", bytes_, name,
                           context_.most_bytes - kSpare);
  }
  const VkBufferCreateInfo buffer{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                  .size = bytes_ + kSpare,
                                  .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                                           VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                           VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  context_.check(api.CreateBuffer(context_.device, &buffer, nullptr, &buffer_), action);
  VkMemoryRequirements needs{};
  api.GetBufferMemoryRequirements(context_.device, buffer_, &needs);

  // Drivers list the best type first. The host reads uncached memory very slowly.
  const VkMemoryPropertyFlags required =
      place == Place::Host ? VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT : 0;
  const VkMemoryPropertyFlags preferred =
      place == Place::Host ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  std::optional<uint32_t> chosen;
  for (const VkMemoryPropertyFlags wanted : {required, required | preferred}) {
    for (uint32_t type = context_.memory.memoryTypeCount; type-- > 0;) {
      const VkMemoryType& offer = context_.memory.memoryTypes[type];
      const bool allowed = (needs.memoryTypeBits >> type & 1) != 0 && (offer.propertyFlags & ~kPlainMemory) == 0 &&
                           needs.size <= context_.memory.memoryHeaps[offer.heapIndex].size;
      if (allowed && (offer.propertyFlags & wanted) == wanted) chosen = type;
    }
  }
  if (!chosen) context_.check(VK_ERROR_OUT_OF_DEVICE_MEMORY, action);
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo request{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, chosen.value_or(0)};
  context_.check(api.AllocateMemory(context_.device, &request, nullptr, &memory_), action);
  context_.check(api.BindBufferMemory(context_.device, buffer_, memory_, 0), action);
  const VkBufferDeviceAddressInfo which{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer_};
  base_ = api.GetBufferDeviceAddress(context_.device, &which);
  skipped_ = -base_ % kAlignment;
  if (place == Place::Device) return;
  void* mapped = nullptr;
  context_.check(api.MapMemory(context_.device, memory_, 0, VK_WHOLE_SIZE, 0, &mapped), action);
  mapped_ = static_cast<char*>(mapped);
}

void Memory::release() {
  if (context_.is_inherited()) return;
  context_.api.DestroyBuffer(context_.device, buffer_, nullptr);
  context_.api.FreeMemory(context_.device, memory_, nullptr);
  --context_.allocations;
}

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

void finish(void* stream) { static_cast<Batch*>(stream)->finish(); }

std::unique_ptr<DeviceBlock> make_block(size_t bytes, const void* source) {
  return std::make_unique<Block>(bytes, source);
}

}  // namespace tegula::vulkan
