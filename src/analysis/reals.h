#pragma once

#include <optional>

#include "ir/expr.h"

namespace tegula {

/// The value of a float expression that is made of constants by arithmetic, rounded at each step as a kernel would
/// round it. Empty for any other expression, and where a step leaves its type's range.
std::optional<double> constant_real(const Expr& expr);

}  // namespace tegula
