#include "analysis/evaluate.h"

#include <algorithm>
#include <bit>

#include "support/integers.h"

namespace tegula {
namespace {

using Values = std::vector<int64_t>;

/// The operations that layouts are made of, without `fold`'s dispatch at every point. False for any other.
bool apply_common(const Expr& expr, Values& left, const Values& right) {
  if (expr->type != DType::Int32) return false;
  const auto each = [&](auto operation) {
    int64_t* values = left.data();
    const int64_t* others = right.data();
    for (size_t point = 0, count = left.size(); point < count; ++point) {
      values[point] = static_cast<int32_t>(operation(values[point], others[point]));
    }
    return true;
  };
  const int64_t by = expr->operands[1].constant().value_or(0);
  const int shift = std::countr_zero(static_cast<uint64_t>(by));
  if (expr->op == Op::Add) return each([](int64_t a, int64_t b) { return a + b; });
  if (expr->op == Op::Multiply) return each([](int64_t a, int64_t b) { return a * b; });
  if (!is_power_of_two(by)) return false;
  if (expr->op == Op::FloorDivide) return each([&](int64_t a, int64_t) { return a >> shift; });
  if (expr->op == Op::FloorModulo) return each([](int64_t a, int64_t b) { return a & (b - 1); });
  return false;
}

/// The value at one point, given those of the operands.
std::optional<int64_t> apply(const Expr& expr, const std::vector<Values>& operands, size_t point) {
  const int64_t first = operands[0][point];
  switch (expr->op) {
    case Op::Table: return first >= 0 && first < std::ssize(*expr->table) ? (*expr->table)[first] : 0;
    case Op::Cast:
    case Op::Reinterpret: return wrap(first, expr->type);
    case Op::Negate: return fold(Op::Subtract, expr->type, 0, first);
    case Op::BitNot: return expr->type == DType::Bool ? 1 - first : wrap(~first, expr->type);
    case Op::Not: return 1 - first;
    case Op::Select: return operands[first != 0 ? 1 : 2][point];
    default: return fold(expr->op, expr->operands[0]->type, first, operands[1][point]);
  }
}

}  // namespace

std::optional<Values> evaluate(const Expr& expr, const std::vector<Column>& columns, size_t points) {
  if (is_float(expr->type) || expr->op == Op::Load || expr->op == Op::Call) return std::nullopt;
  if (expr->op == Op::Integer) return Values(points, expr->integer);
  if (expr->op == Op::Variable) {
    const auto found =
        std::ranges::find(columns, expr.get(), [](const Column& column) { return column.variable.get(); });
    return found == columns.end() ? std::nullopt : std::optional(found->values);
  }
  std::vector<Values> operands;
  for (const Expr& operand : expr->operands) {
    auto values = evaluate(operand, columns, points);
    if (!values) return std::nullopt;
    operands.push_back(std::move(*values));
  }
  if (operands.size() == 2 && apply_common(expr, operands[0], operands[1])) return std::move(operands[0]);
  for (size_t point = 0; point < points; ++point) {
    const auto value = apply(expr, operands, point);
    if (!value) return std::nullopt;
    operands[0][point] = *value;
  }
  return std::move(operands[0]);
}

std::vector<Column> all_points(const Exprs& axes, const std::vector<int64_t>& shape) {
  const int64_t points = volume(shape);
  std::vector<Column> columns;
  int64_t run = points;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Values values(points);
    run = points == 0 ? 1 : run / shape[axis];
    for (int64_t point = 0; point < points; ++point) values[point] = point / run % shape[axis];
    columns.push_back({axes[axis], std::move(values)});
  }
  return columns;
}

}  // namespace tegula
