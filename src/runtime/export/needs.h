// What exported code needs of a machine, as words. Files hold them, so a word never changes its meaning, and one that a
// release does not know is a need that is not met.
#pragma once

#include <string>
#include <vector>

#include "runtime/export/bundle.h"

namespace tegula {

struct MatrixUnit;

/// Of a library that the host's compiler makes with these flags: the system, and the instruction sets that it may use.
std::vector<std::string> host_needs(const std::vector<std::string>& flags);
/// Of code that was made for this machine's Vulkan device, and uses those units.
std::vector<std::string> vulkan_needs(const std::vector<const MatrixUnit*>& units);

/// Why the edition cannot run on this machine, or on `gpu` if it is for CUDA or HIP; empty if it can.
std::string obstacle_to(const Bundle::Edition& edition, const Gpu* gpu);

}  // namespace tegula
