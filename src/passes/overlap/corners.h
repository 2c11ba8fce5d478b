#pragma once

#include "analysis/facts.h"

namespace tegula {

/// A condition without the loop's axes that makes `condition` equal `value` in every iteration; null if none is found.
Expr throughout(const Expr& condition, bool value, const Parallel& loop, const Facts& facts);

}  // namespace tegula
