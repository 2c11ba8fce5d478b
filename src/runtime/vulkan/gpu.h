// The Vulkan runtime, as the rest of Tegula sees it. A process uses one device, opened at the first need.
#pragma once

#include "runtime/gpu.h"
#include "runtime/vulkan/description.h"

namespace tegula::vulkan {

/// Throws UnsupportedError, saying what is missing, if there is no loader or no device that will do.
const Description& description();
const Gpu& gpu();
/// Whether there is a device that will do, and that is no software driver.
bool has_hardware();

}  // namespace tegula::vulkan
