// The HIP runtime, as the rest of Tegula sees it. AMD's library is opened at the first need.
#pragma once

#include <optional>

#include "runtime/gpu.h"

namespace tegula::hip {

/// The device of that index, or else this thread's.
const Gpu& gpu(std::optional<int> index);
int gpu_count();
/// Why a HIP that is installed cannot be used; empty if it can, or if there is no HIP or no device.
std::string driver_trouble();

}  // namespace tegula::hip
