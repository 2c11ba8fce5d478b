#pragma once

#include <vector>

#include "target/target.h"

namespace tegula {

/// The matrix units of an NVIDIA GPU with this compute capability (80 for 8.0), best first.
std::vector<const MatrixUnit*> nvidia_units(int capability, bool has_wgmma);

}  // namespace tegula
