// What the CUDA emitter and the simulator agree on.
#pragma once

#include <string_view>

namespace tegula {

/// The line between the device prelude and the kernels. The simulator replaces all that precedes it.
inline constexpr std::string_view kKernelsMarker = "// ---- Kernels ----\n";

}  // namespace tegula
