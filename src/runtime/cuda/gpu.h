// The CUDA runtime, as the rest of Tegula sees it. The driver is opened at the first need.
#pragma once

#include <optional>

#include "runtime/gpu.h"

namespace tegula::cuda {

/// The device of that index, or else that of this thread's context, or else the first.
const Gpu& gpu(std::optional<int> index);
int gpu_count();
/// Why a driver that is installed cannot be used; empty if it can, or if there is no driver or no device.
std::string driver_trouble();
/// The newest major version of CUDA that the driver runs, or INT_MAX if there is no device.
int newest_version();

}  // namespace tegula::cuda
