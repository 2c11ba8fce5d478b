#include "runtime/vulkan/memory.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "support/error.h"

namespace tegula::vulkan {
namespace {

/// The other properties need features that may be off.
constexpr VkMemoryPropertyFlags kPlainMemory =
    VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
    VK_MEMORY_PROPERTY_HOST_CACHED_BIT;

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

}  // namespace tegula::vulkan
