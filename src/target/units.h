#pragma once

#include <vector>

#include "target/target.h"

namespace tegula {

/// The matrix units of an NVIDIA GPU with this compute capability (80 for 8.0), best first.
std::vector<const MatrixUnit*> nvidia_units(int capability, bool has_wgmma);
std::vector<const MatrixUnit*> nvidia_sparse_units(int capability, bool has_wgmma);
/// Those of consumer Blackwell that scale their operands.
std::vector<const MatrixUnit*> nvidia_scaled_units();

/// The dense mma.sync of this depth for these types; null if Tegula knows none.
const MatrixUnit* find_mma_sync(int k, const MatrixUnit::Types& types);

}  // namespace tegula
