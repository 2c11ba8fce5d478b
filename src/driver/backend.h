// What runs each target, and what compiles for it.
#pragma once

#include <string>
#include <vector>

#include "driver/cache.h"
#include "runtime/executable.h"

namespace tegula {

/// `wanted`, or what stands in for it on this device, with the reason in `obstacle`.
Target usable_target(const Target& wanted, bool simulate, std::string& obstacle);
Engine engine_for(const Target& target, bool simulate);
/// With no GPU, it compiles for CUDA or HIP, as the architecture says.
Backend gpu_backend(const Gpu* gpu, const std::string& architecture, const std::vector<std::string>& flags);
/// `gpu` is null unless the engine is Cuda, Hip or Vulkan.
Backend backend_for(Engine engine, const Gpu* gpu, const std::vector<std::string>& flags);

}  // namespace tegula
