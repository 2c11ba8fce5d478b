#pragma once

// The part of HIP's binary interface that Tegula uses, as of ROCm 6.0. Declaring it here lets one build serve machines
// with and without ROCm. tests/python/runtime/test_hip_runtime.py holds it against hip_runtime_api.h.

#include <array>

#include "runtime/streams/api.h"

namespace tegula::hip {

using streams::Handle;
using streams::Result;

enum class DeviceAttribute : int { Processors = 63, BlockSharedBytes = 74 };

/// hipDeviceProp_tR0600, whose layout later releases keep.
struct alignas(8) DeviceProperties {
  std::array<char, 1160> before;
  std::array<char, 256> architecture;  ///< With the modes that it is in: "gfx942:sramecc+:xnack-".
  std::array<char, 56> after;
};

struct RuntimeApi : streams::Api {
  Result (*device_attribute)(int* value, DeviceAttribute attribute, int device);
  Result (*device_properties)(DeviceProperties* properties, int device);
  Result (*current_device)(int* device);
  Result (*set_device)(int device);
  Result (*launch)(Handle function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Handle stream, void** arguments,
                   void** extra);
  Result (*launch_cooperative)(Handle function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                               unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                               Handle stream, void** arguments);
};

}  // namespace tegula::hip
