#pragma once

#include "ir/program.h"

namespace tegula {

/// The number of blocks in the grid, as an Int64.
Expr block_count(const Launch& launch);
/// Binds the launch's block indices to those of the block at `position` in its order. The blocks of a cluster are
/// consecutive, and whole clusters take that order.
Stmt locate_block(const Launch& launch, const Expr& position);

}  // namespace tegula
