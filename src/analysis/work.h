#pragma once

#include "ir/program.h"

namespace tegula {

/// What the tile operations of a traced program amount to, with both sides of each branch counted.
struct TileWork {
  double flops = 0;         ///< Of its GEMMs.
  double global_bytes = 0;  ///< That its copies read from tensors and write to them.
};

/// Throws if such an operation runs a number of times that only a call can tell.
TileWork count_tile_work(const Program& program);

}  // namespace tegula
