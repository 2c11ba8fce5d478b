#pragma once

#include <optional>
#include <vector>

#include "ir/expr.h"

namespace tegula {

/// The most points that are ever enumerated.
constexpr int64_t kMostPoints = int64_t{1} << 22;

/// A variable's value at each of many points.
struct Column {
  Expr variable;
  std::vector<int64_t> values;
};

/// The value of an integer or Bool expression at each of `points` points. Empty if it depends on anything but the
/// columns' variables, or divides by zero.
std::optional<std::vector<int64_t>> evaluate(const Expr& expr, const std::vector<Column>& columns, size_t points);

/// Columns that run `axes` through every point of `shape`, in row-major order.
std::vector<Column> all_points(const Exprs& axes, const std::vector<int64_t>& shape);

}  // namespace tegula
