#pragma once

#include "ir/program.h"

namespace tegula {

/// A division in an index or a loop's bound, whose dividend holds a product that may not fit 32 bits.
struct LargeQuotient {
  Expr step;
  Expr reach;  ///< A bound on the dividend that a call can compute, as an Int64; null if it depends on memory.
};

std::vector<LargeQuotient> large_quotients(const Program& program, const Launch& launch);

}  // namespace tegula
