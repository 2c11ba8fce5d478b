#include "analysis/reals.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/small_float.h"

namespace tegula {
namespace {

std::optional<double> nearest_in(DType type, double value) {
  if (!encode_float(value, type)) return std::nullopt;
  if (type == DType::Float32) return static_cast<float>(value);
  const auto format = small_float(type);
  if (!format || !std::isfinite(value) || value == 0) return value;
  const int last_place = std::max(std::ilogb(value), 1 - format->bias) - format->fraction_bits;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
}

std::optional<double> before_rounding(const Expr& expr) {
  std::vector<double> values;
  for (const Expr& operand : expr->operands) {
    const auto value = constant_real(operand);
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  switch (expr->op) {
    case Op::Real: return expr->real;
    case Op::Cast: return values[0];
    case Op::Negate: return -values[0];
    case Op::Add: return values[0] + values[1];
    case Op::Subtract: return values[0] - values[1];
    case Op::Multiply: return values[0] * values[1];
    case Op::Divide: return values[0] / values[1];
    case Op::Min: return std::fmin(values[0], values[1]);
    case Op::Max: return std::fmax(values[0], values[1]);
    default: return std::nullopt;
  }
}

}  // namespace

std::optional<double> constant_real(const Expr& expr) {
  if (!is_float(expr->type) || expr->reads_memory) return std::nullopt;
  const auto value = before_rounding(expr);
  return value ? nearest_in(expr->type, *value) : std::nullopt;
}

}  // namespace tegula
