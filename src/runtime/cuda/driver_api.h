#pragma once

// The part of the CUDA driver's binary interface that Tegula uses, as of CUDA 12.0. Declaring it here lets one build,
// made without the toolkit, serve machines with and without a GPU. tests/python/runtime/test_cuda_runtime.py holds it
// against cuda.h.

#include <array>
#include <cstddef>
#include <cstdint>

#include "runtime/streams/api.h"

namespace tegula::cuda {

using streams::Address;
using streams::Handle;
using streams::Result;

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
enum class MapElement : int { Bytes1 = 0, Bytes2 = 1, Bytes4 = 2, Bytes8 = 4, Float32 = 7 };
enum class MapInterleave : int { None = 0 };
enum class MapSwizzle : int { None = 0, Bytes32 = 1, Bytes64 = 2, Bytes128 = 3 };
enum class MapPromotion : int { Bytes128 = 2 };
enum class MapFill : int { Zero = 0 };

struct DriverApi : streams::Api {
  Result (*version)(int* version);
  Result (*device_attribute)(int* value, DeviceAttribute attribute, int device);
  Result (*retain_primary_context)(Handle* context, int device);
  Result (*current_context)(Handle* context);
  Result (*current_device)(int* device);
  Result (*push_context)(Handle context);
  Result (*pop_context)(Handle* context);
  Result (*set_function_attribute)(Handle function, FunctionAttribute attribute, int value);
  Result (*launch)(const LaunchConfig* config, Handle function, void** arguments, void** extra);
  Result (*create_pool)(Handle* pool, const PoolProperties* properties);
  Result (*set_pool_attribute)(Handle pool, PoolAttribute attribute, void* value);
  Result (*allocate_in_order)(Address* address, size_t bytes, Handle pool, Handle stream);
  Result (*free_in_order)(Address address, Handle stream);
  Result (*encode_tensor_map)(EncodedTensorMap* map, MapElement element, uint32_t rank, void* address,
                              const uint64_t* extents, const uint64_t* byte_strides, const uint32_t* box,
                              const uint32_t* steps, MapInterleave interleave, MapSwizzle swizzle,
                              MapPromotion promotion, MapFill fill);
};

}  // namespace tegula::cuda
