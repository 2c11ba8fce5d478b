#pragma once

// The part of the CUDA driver's binary interface that Tegula uses, as of CUDA 12.0. Declaring it here lets one build,
// made without the toolkit, serve machines with and without a GPU. tests/python/runtime/test_cuda_runtime.py holds it
// against cuda.h.

#include <array>
#include <cstddef>
#include <cstdint>

namespace tegula::cuda {

using Result = int;
/// A context, module, function, stream, event or memory pool.
using Handle = void*;
using Address = unsigned long long;

constexpr Result kOutOfMemory = 2;
constexpr Result kCooperativeLaunchTooLarge = 720;

enum class DeviceAttribute : int {
  Processors = 16,
  MajorCapability = 75,
  MinorCapability = 76,
  BlockSharedBytes = 97,
  HasMemoryPools = 115,
};
enum class FunctionAttribute : int { DynamicSharedBytes = 8, AllowsLargeClusters = 14 };
enum class PoolAttribute : int { ReleaseThreshold = 4 };

struct LaunchAttribute {
  enum class Kind : int { Cooperative = 2, ClusterShape = 4, StartsEarly = 6 };
  Kind kind;
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct PoolProperties {
  int allocation_type = 1;  ///< Pinned.
  int handle_types = 0;
  int location_type = 1;  ///< A device.
  int device = 0;
  std::array<uint64_t, 9> defaults{};
};

struct alignas(128) EncodedTensorMap {
  std::array<uint64_t, 16> opaque;
};
enum class MapElement : int { Bytes1 = 0, Bytes2 = 1, Bytes4 = 2, Bytes8 = 4 };
enum class MapInterleave : int { None = 0 };
enum class MapSwizzle : int { None = 0, Bytes32 = 1, Bytes64 = 2, Bytes128 = 3 };
enum class MapPromotion : int { Bytes128 = 2 };
enum class MapFill : int { Zero = 0 };

struct DriverApi {
  Result (*initialise)(unsigned flags);
  Result (*version)(int* version);
  Result (*error_name)(Result error, const char** name);
  Result (*error_text)(Result error, const char** text);
  Result (*device_count)(int* count);
  Result (*device)(int* device, int index);
  Result (*device_name)(char* name, int length, int device);
  Result (*device_attribute)(int* value, DeviceAttribute attribute, int device);
  Result (*retain_primary_context)(Handle* context, int device);
  Result (*current_context)(Handle* context);
  Result (*current_device)(int* device);
  Result (*push_context)(Handle context);
  Result (*pop_context)(Handle* context);
  Result (*load_module)(Handle* module, const void* image);
  Result (*function)(Handle* function, Handle module, const char* name);
  Result (*set_function_attribute)(Handle function, FunctionAttribute attribute, int value);
  Result (*blocks_per_processor)(int* blocks, Handle function, int threads, size_t shared_bytes);
  Result (*launch)(const LaunchConfig* config, Handle function, void** arguments, void** extra);
  Result (*synchronise)(Handle stream);
  Result (*synchronise_context)();
  Result (*allocate)(Address* address, size_t bytes);
  Result (*free)(Address address);
  Result (*create_pool)(Handle* pool, const PoolProperties* properties);
  Result (*set_pool_attribute)(Handle pool, PoolAttribute attribute, void* value);
  Result (*allocate_in_order)(Address* address, size_t bytes, Handle pool, Handle stream);
  Result (*free_in_order)(Address address, Handle stream);
  Result (*upload)(Address to, const void* from, size_t bytes, Handle stream);
  Result (*download)(void* to, Address from, size_t bytes, Handle stream);
  Result (*fill_bytes)(Address to, unsigned char value, size_t bytes, Handle stream);
  Result (*create_event)(Handle* event, unsigned flags);
  Result (*destroy_event)(Handle event);
  Result (*record_event)(Handle event, Handle stream);
  Result (*time_between)(float* milliseconds, Handle start, Handle end);
  Result (*encode_tensor_map)(EncodedTensorMap* map, MapElement element, uint32_t rank, void* address,
                              const uint64_t* extents, const uint64_t* byte_strides, const uint32_t* box,
                              const uint32_t* steps, MapInterleave interleave, MapSwizzle swizzle,
                              MapPromotion promotion, MapFill fill);
};

}  // namespace tegula::cuda
