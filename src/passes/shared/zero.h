#pragma once

#include <bit>

#include "ir/expr.h"

namespace tegula {

/// Whether `value` is a constant with no bit set, which is what a copy leaves in place of an element outside a tensor.
inline bool is_zero(const Expr& value) {
  if (value->op == Op::Cast) return is_zero(value->operands[0]);
  return value.is(0) || (value->op == Op::Real && std::bit_cast<int64_t>(value->real) == 0);
}

}  // namespace tegula
