// What the CUDA emitter and the simulator agree on.
#pragma once

#include <string_view>

namespace tegula {

/// The line between the device prelude and the kernels. The simulator replaces all that precedes it.
inline constexpr std::string_view kKernelsMarker = "// ---- Kernels ----\n";

/// The line before a load whose value the program may not want, so that it races with nothing. MSL text has it too.
inline constexpr std::string_view kSpeculativeComment = "// Loaded early, and perhaps not used.";

}  // namespace tegula
