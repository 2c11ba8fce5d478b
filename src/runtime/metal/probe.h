#pragma once

#include <string>

namespace tegula {

/// Why the Apple GPU, or the simulated one, must not run code for "metal4"; empty if it may.
///
/// That code relies on a lane layout that Apple does not promise, and on an M4 it would be wrong in silence. So beyond
/// asking the system, this runs a kernel that checks the layout and one product of each form. It runs once a process.
std::string metal4_obstacle(bool simulate);

/// The text of that kernel, which prelude/metal_probe.h describes.
std::string metal_probe_source();

}  // namespace tegula
