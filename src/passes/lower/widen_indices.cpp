// Where a tensor may be huge, computes in 64 bits whatever arithmetic on indices and sizes may leave 32.
//
//   k = block * 4096 + i; A[k / n, k % n]   =>   k = int64(block) * 4096 + i; A[int32(k / n), int32(k % n)]
//
// Runs last: every pass before it takes indices not to overflow, and this makes that true. Arithmetic on data alone is
// left as the user wrote it.
#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "passes/passes.h"

namespace tegula {
namespace {

/// Whether this one step may leave 32 bits.
bool may_overflow(const Expr& expr, const Facts& facts) {
  const auto magnitude = [&](const Expr& value) {
    const Interval range = facts.bounds(value);
    return std::max(-static_cast<double>(range.least), static_cast<double>(range.most));
  };
  // The bounds of a product of variables are cut to its type's.
  if (expr->op == Op::Multiply) return magnitude(expr->operands[0]) * magnitude(expr->operands[1]) > INT32_MAX;
  if (expr->op == Op::ShiftLeft)
    return magnitude(expr->operands[0]) * std::exp2(magnitude(expr->operands[1])) > INT32_MAX;
  return (expr->op == Op::Add || expr->op == Op::Subtract) && magnitude(expr) > INT32_MAX;
}

/// The operations that indices are made with. Any other, such as a hash's XOR, sees its operands wrapped.
bool is_arithmetic(Op op) {
  return (op >= Op::Add && op <= Op::BitOr) || op == Op::ShiftLeft || op == Op::ShiftRight || op == Op::Select;
}

bool compares(Op op) { return op == Op::Equal || op == Op::NotEqual || op == Op::Less || op == Op::LessEqual; }

class Widener {
 public:
  Stmt statement(const Stmt& stmt, const Facts& facts) {
    if (const auto* let = stmt.as<Let>()) {
      if (is_data(let->value)) data_.insert(let->variable.get());
      if (const Expr value = widened(let->value, facts); value->type != let->value->type) {
        const Var twin = twin_of(let->variable);
        return block({{Let{twin, value}, stmt.where()}, narrow(let->variable, stmt.where())});
      }
    } else if (const auto* loop = stmt.as<For>()) {
      if (const Expr extent = widened(loop->extent, facts); extent->type != loop->extent->type) {
        For wide = *loop;
        wide.variable = twin_of(loop->variable);
        wide.extent = extent;
        wide.body = block(
            {narrow(loop->variable, stmt.where()), statement(loop->body, facts.within(loop->variable, loop->extent))});
        return {wide, stmt.where()};
      }
    } else {
      visit_fields(stmt, {.definition = [&](const Var& variable) { data_.insert(variable.get()); }});
    }
    const Stmt outer =
        map_fields(stmt, {.expr = [&](const Expr& expr) { return cast(expr->type, widened(expr, facts)); }});
    return map_children(outer, facts, [&](const Stmt& inner, const Facts& known) { return statement(inner, known); });
  }

 private:
  Var twin_of(const Var& variable) { return twins_[variable.get()] = Var(variable->name, DType::Int64); }

  Stmt narrow(const Var& variable, const SourceLocation& where) const {
    return {Let{variable, cast(DType::Int32, twins_.at(variable.get()))}, where};
  }

  bool is_data(const Expr& expr) const {
    return expr->reads_memory || data_.contains(expr.get()) ||
           std::ranges::any_of(expr->operands, [&](const Expr& operand) { return is_data(operand); });
  }

  /// The exact value of `expr`, as an Int64 if it is an Int32 that may not hold it.
  Expr widened(const Expr& expr, const Facts& facts) const {
    if (const auto twin = twins_.find(expr.get()); twin != twins_.end()) return twin->second;
    Exprs operands;
    bool is_wide = expr->type == DType::Int32 && may_overflow(expr, facts) && !is_data(expr);
    for (const Expr& operand : expr->operands) {
      operands.push_back(widened(operand, facts));
      is_wide |= operands.back()->type != operand->type;
    }
    is_wide &= is_arithmetic(expr->op) || compares(expr->op) || expr->op == Op::Cast;
    for (size_t index = 0; index < operands.size(); ++index) {
      const DType type = expr->operands[index]->type;
      operands[index] = cast(is_wide && type == DType::Int32 ? DType::Int64 : type, operands[index]);
    }
    return with_operands(expr, std::move(operands));
  }

  std::unordered_map<const ExprNode*, Var> twins_;
  std::unordered_set<const ExprNode*> data_;  ///< The variables that hold what was read from memory.
};

}  // namespace

Launch widen_indices(Launch launch, const Context& context) {
  if (launch.body && may_be_huge(context.program))
    launch.body = Widener().statement(launch.body, context.facts(launch));
  return launch;
}

}  // namespace tegula
