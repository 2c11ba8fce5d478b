// Where a tensor may be huge, computes in 64 bits whatever arithmetic on indices and sizes may leave 32.
//
//   k = block * 4096 + i; A[k / n, k % n]   =>   k = int64(block) * 4096 + i; A[int32(k / n), int32(k % n)]
//
// Runs after `simplify`: every pass before it takes indices not to overflow, and this makes that true. So it cannot ask
// Facts for bounds. Arithmetic on data alone is left as the user wrote it.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "analysis/spans.h"
#include "ir/visit.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

/// An expression rewritten to give its exact value: as an Int64, if it is an Int32 that may not hold that.
struct Exact {
  Expr value;
  double magnitude = INT32_MAX;  ///< A bound on it.
  bool is_data = false;          ///< It depends on memory.
};

/// A bound on an operation's result. Empty unless indices are made with it: a hash's XOR sees its operands wrapped.
std::optional<double> magnitude_of(const Expr& expr, const std::vector<Exact>& operands) {
  const double a = operands.front().magnitude;
  const double b = operands.back().magnitude;
  const double least_b = std::max<double>(0, expr->operands.back().constant().value_or(0));
  switch (expr->op) {
    case Op::Add:
    case Op::Subtract:
    case Op::BitOr: return a + b;
    case Op::Multiply: return a * b;
    case Op::FloorDivide:
    case Op::TruncDivide: return std::ceil(a / std::max(1.0, least_b));
    case Op::FloorModulo:
    case Op::TruncModulo: return b;
    case Op::ShiftLeft: return a * std::exp2(std::min(b, 32.0));
    case Op::ShiftRight: return std::ceil(a / std::exp2(least_b));
    case Op::BitAnd: return least_b > 0 ? b : a + b;
    case Op::Min:
    case Op::Max:
    case Op::Negate: return std::max(a, b);
    case Op::Select: return std::max(operands[1].magnitude, b);
    default: return std::nullopt;
  }
}

bool compares(Op op) { return op == Op::Equal || op == Op::NotEqual || op == Op::Less || op == Op::LessEqual; }

class Widener {
 public:
  explicit Widener(const Launch& launch) {
    for (const Var& index : {launch.thread, launch.warp, launch.lane}) {
      variables_[index.get()] = {index, static_cast<double>(launch.threads)};
    }
    for (const Var& index : {launch.blocks.front(), launch.launched}) {
      variables_[index.get()] = {index, static_cast<double>(launch.grid.front().constant().value_or(INT32_MAX))};
    }
  }

  Stmt statement(const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) {
      const Exact value = exact(let->value);
      return {Let{define(let->variable, let->value, value), value.value}, stmt.where()};
    }
    if (const auto* loop = stmt.as<For>()) {
      const Exact extent = exact(loop->extent);
      For result = *loop;
      result.variable = define(loop->variable, loop->extent, {extent.value, extent.magnitude});
      result.extent = extent.value;
      result.body = statement(loop->body);
      return {result, stmt.where()};
    }
    return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return statement(inner); },
                             .expr = [&](const Expr& expr) { return cast(expr->type, exact(expr).value); },
                             .definition =
                                 [&](const Var& variable) {
                                   variables_[variable.get()] = {.value = variable, .is_data = true};
                                   return variable;
                                 }});
  }

 private:
  /// The variable that stands for `variable` from here on: an Int64 if `written` has become one.
  Var define(const Var& variable, const Expr& written, const Exact& bound) {
    Var result = bound.value->type == written->type ? variable : Var(variable->name, DType::Int64);
    variables_[variable.get()] = {result, bound.magnitude, bound.is_data};
    return result;
  }

  Exact exact(const Expr& expr) const {
    if (const auto known = variables_.find(expr.get()); known != variables_.end()) return known->second;
    if (const auto value = expr.constant()) return {expr, std::abs(static_cast<double>(*value))};
    const double unknown = bits_of(expr->type) < 32 ? std::exp2(bits_of(expr->type)) : INT32_MAX;
    if (expr->operands.empty()) return {expr, unknown};

    std::vector<Exact> parts;
    bool is_data = expr->op == Op::Load;
    bool has_wide_part = false;
    for (const Expr& operand : expr->operands) {
      parts.push_back(exact(operand));
      is_data |= parts.back().is_data;
      has_wide_part |= parts.back().value->type != operand->type;
    }
    const std::optional<double> magnitude = expr->type == DType::Int32 ? magnitude_of(expr, parts) : std::nullopt;
    const bool overflows = magnitude > INT32_MAX && (has_wide_part || !is_data);
    const bool is_wide = overflows || (has_wide_part && (magnitude || compares(expr->op) || expr->op == Op::Cast));
    Exprs operands;
    for (size_t index = 0; index < parts.size(); ++index) {
      const DType type = expr->operands[index]->type;
      operands.push_back(cast(is_wide && type == DType::Int32 ? DType::Int64 : type, parts[index].value));
    }
    const Expr value = with_operands(expr, std::move(operands));
    if (overflows) return {value, magnitude.value_or(unknown), is_data};
    const double otherwise = expr->op == Op::BitXor ? parts[0].magnitude + parts[1].magnitude : unknown;
    return {cast(expr->type, value), std::min(magnitude.value_or(otherwise), unknown), is_data};
  }

  std::unordered_map<const ExprNode*, Exact> variables_;
};

}  // namespace

Launch widen_indices(Launch launch, const Context& context) {
  if (launch.body && may_be_huge(context.program)) launch.body = Widener(launch).statement(launch.body);
  return launch;
}

}  // namespace tegula
