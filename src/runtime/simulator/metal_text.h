// Turns MSL text into C++ for the simulator. Only the declarations of pointers and arrays change, into types that check
// their accesses; everything else, the prelude included, is compiled as it is against stand-ins for Apple's headers.
#pragma once

#include <string>

#include "support/artifact.h"

namespace tegula::simulator {

inline bool is_metal(const Artifact& artifact) { return artifact.target.starts_with("metal"); }

/// $TEGULA_SIMULATED_CHIP: "m5", the default, or "m4". Throws Error for anything else.
std::string simulated_chip();

/// The artifact's text with checked declarations, line for line.
std::string metal_listing(const Artifact& artifact);
/// The whole program. `host_prelude` is the simulator's text about scalars and memory.
std::string metal_program(const Artifact& artifact, std::string_view host_prelude);

}  // namespace tegula::simulator
