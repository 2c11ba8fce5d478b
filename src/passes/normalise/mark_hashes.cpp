// Moves the arithmetic of hashes to the unsigned type, where every later pass knows that it wraps.
//
//   H[(key * 40503 + 7) >> 20]   =>   H[int32(uint32(key) * 40503 + 7) >> 20]
//
// The passes take signed indices not to overflow, and divide them freely. So this runs first, while each division is
// still the user's. It must leave offsets such as `page * 64 + j` alone, or copies would lose their vectors. A hash is
// a step that may leave its type, is not among the sums and products at the top of an index, and is one of these:
// - a product of data with data, or a step that mixes a constant into data or a scalar parameter;
// - a product with a large odd constant, or a step on constants and small counters alone;
// - a further step on a hash.
// Where tensors are huge, offsets are widened instead, and only data times a large odd constant starts a hash.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "analysis/effects.h"
#include "analysis/form.h"
#include "analysis/spans.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"
#include "passes/normalise/wide_offsets.h"

namespace tegula {
namespace {

/// The sums and products at the top of `expr`, done in an unsigned type of the same width.
Expr unsigned_steps(const Expr& expr, DType type) {
  if (expr->op == Op::Cast && expr->operands[0]->type == type) return expr->operands[0];
  if (!can_overflow(expr->op)) return cast(type, expr);
  Exprs operands;
  for (const Expr& operand : expr->operands) operands.push_back(unsigned_steps(operand, type));
  return with_operands(expr, std::move(operands));
}

/// The sums and products of a narrow signed type at the top of `expr`, done in `type`.
Expr widened_steps(const Expr& expr, DType type) {
  if (!can_overflow(expr->op) || !is_signed(expr->type) || !is_integer(expr->type)) return cast(type, expr);
  Exprs operands;
  for (const Expr& operand : expr->operands) operands.push_back(widened_steps(operand, type));
  return with_operands(expr, std::move(operands));
}

/// The names, variables and arrays whose values are among the sums and products at the top of a tensor's index.
std::set<const void*> names_at_tops(const Stmt& body) {
  const Offsets offsets(body);
  std::set<const void*> names;
  const std::function<void(const Expr&)> follow = [&](const Expr& expr) {
    if (can_overflow(expr->op) || expr->op == Op::Cast) std::ranges::for_each(expr->operands, follow);
    if (names.insert(expr->op == Op::Load ? static_cast<const void*>(expr->buffer.get()) : expr.get()).second)
      std::ranges::for_each(offsets.sources_of(expr), follow);
  };
  walk(body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->scope == Scope::Global) std::ranges::for_each(access.starts, follow);
    }
  });
  return names;
}

class HashMarker {
 public:
  HashMarker(const Program& program, const Stmt& body) : is_widened_(may_be_huge(program)) {
    if (is_widened_) tops_ = names_at_tops(body);
    for (const Parameter& parameter : program.parameters) {
      if (parameter.scalar) variables_[parameter.scalar.get()] = {.expr = parameter.scalar, .is_given = true};
    }
  }

  /// Goes from the top down, so that no fact comes from a hash that is not marked yet.
  Stmt visit(const Stmt& stmt, Facts facts) {
    if (!stmt.is<Block>()) {
      return map_children(mark_fields(stmt, facts), facts,
                          [&](const Stmt& inner, const Facts& known) { return visit(inner, known); });
    }
    Stmts body;
    for (const Stmt& inner : stmt.as<Block>()->body) facts = facts.after(body.emplace_back(visit(inner, facts)));
    return block(body);
  }

 private:
  struct Marked {
    Expr expr;
    bool is_hash = false;     ///< Or is made from one.
    bool is_given = false;    ///< It depends on a scalar parameter.
    bool is_counted = false;  ///< It is made from constants and small counters alone, so its bounds are close.
  };

  Stmt mark_fields(const Stmt& stmt, const Facts& facts) {
    if (const auto* let = stmt.as<Let>()) {
      Marked& known = variables_[let->variable.get()] = mark(let->value, facts, tops_.contains(let->variable.get()));
      return stmt.with(&Let::value, std::exchange(known.expr, let->variable));
    }
    if (const auto* store = stmt.as<Store>()) {
      Element to = store->to;
      for (Expr& index : to.indices) index = mark(index, facts, true).expr;
      return {Store{to, mark(store->value, facts, tops_.contains(to.buffer.get())).expr}, stmt.where()};
    }
    const bool has_indices = !stmt.is<If, For, Parallel, While, Assume, Assert>();
    return map_fields(stmt, {.expr = [&](const Expr& expr) { return mark(expr, facts, has_indices).expr; }});
  }

  Marked mark_leaf(const Expr& leaf, const Facts& facts) const {
    if (const auto known = variables_.find(leaf.get()); known != variables_.end()) return known->second;
    constexpr int64_t kSmall = 1 << 21;  // Bounds this low come from the program, and not from the limits of a type.
    const Interval range = leaf->op == Op::Variable ? facts.bounds(leaf) : Interval{0, 0};
    return {.expr = leaf, .is_counted = range.least > -kSmall && range.most < kSmall};
  }

  bool is_suspect(const Marked& step, const Facts& facts) const {
    const Expr& node = step.expr;
    const auto is_data = [&](const Expr& part) { return facts.is_data(part); };
    if (step.is_hash) return true;
    if (is_widened_) return scrambles(node) && is_data(node);
    return step.is_counted || scrambles(node) || (mixes(node) && (step.is_given || is_data(node))) ||
           (node->op == Op::Multiply && std::ranges::all_of(node->operands, is_data));
  }

  /// `at_top` of an index.
  Marked mark(const Expr& expr, const Facts& facts, bool at_top) const {
    if (expr->operands.empty()) return mark_leaf(expr, facts);
    if (at_top && expr->op == Op::Cast && is_linear(expr->type) && bits_of(expr->operands[0]->type) < 32) {
      if (const Expr wide = widened_steps(expr->operands[0], expr->type); wide->op != Op::Cast)
        return mark(wide, facts, true);
    }
    const bool is_step = can_overflow(expr->op) && is_linear(expr->type);
    const bool stays_at_top =
        at_top && (is_step || (bits_of(expr->type) == 64 && (expr->op == Op::Cast || can_overflow(expr->op))));
    Marked result{.expr = expr, .is_counted = true};
    Exprs operands;
    for (const Expr& operand : expr->operands) {
      Marked part = mark(operand, facts, stays_at_top || expr->op == Op::Load);
      result.is_hash = result.is_hash || part.is_hash;
      result.is_given = result.is_given || part.is_given;
      result.is_counted = result.is_counted && part.is_counted;
      operands.push_back(std::move(part.expr));
    }
    if (!std::ranges::equal(operands, expr->operands, {}, &Expr::get, &Expr::get)) {
      result.expr = with_operands(expr, std::move(operands));
    }
    if (expr->op == Op::Load) return {result.expr};
    if (!is_step || at_top || !is_suspect(result, facts) || facts.fits(result.expr)) return result;
    const DType wrapping = expr->type == DType::Int32 ? DType::UInt32 : DType::UInt64;
    return {.expr = cast(expr->type, unsigned_steps(result.expr, wrapping)), .is_hash = true};
  }

  bool is_widened_;
  std::set<const void*> tops_;
  std::unordered_map<const ExprNode*, Marked> variables_;
};

}  // namespace

Launch mark_hashes(Launch launch, const Context& context) {
  if (launch.body) launch.body = HashMarker(context.program, launch.body).visit(launch.body, context.facts(launch));
  return launch;
}

}  // namespace tegula
