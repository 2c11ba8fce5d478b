// Moves the arithmetic of hashes to the unsigned type, where every later pass knows that it wraps.
//
//   H[(key * 40503 + 7) >> 20]   =>   H[int32(uint32(key) * 40503 + 7) >> 20]
//
// The passes take signed indices not to overflow, and divide them freely. So this runs first, while each division is
// still the user's. A hash is a step that may leave its type, and is one of these:
// - a product with a large odd constant;
// - a step on constants and small counters alone;
// - a step on data inside an index;
// - a further step on a hash.
// The sums and products at the top of an index are never one, also where a mask keeps only their low bits.
#include <unordered_map>

#include "analysis/form.h"
#include "analysis/spans.h"
#include "ir/visit.h"
#include "passes/passes.h"

namespace tegula {
namespace {

enum class Use : uint8_t {
  Value,
  Address,  ///< An index, and the sums and products at its top.
  Digits,   ///< What any other operation in an index works on.
};

bool keeps_low_bits(const Expr& expr) {
  const int64_t right = expr->operands.back().constant().value_or(-1);
  return expr->op == Op::FloorModulo ? is_power_of_two(right)
                                     : expr->op == Op::BitAnd && right < INT32_MAX && is_power_of_two(right + 1);
}

/// The sums and products at the top of `expr`, done in an unsigned type of the same width.
Expr unsigned_steps(const Expr& expr, DType type) {
  if (expr->op == Op::Cast && expr->operands[0]->type == type) return expr->operands[0];
  if (!can_overflow(expr->op)) return cast(type, expr);
  Exprs operands;
  for (const Expr& operand : expr->operands) operands.push_back(unsigned_steps(operand, type));
  return with_operands(expr, std::move(operands));
}

class HashMarker {
 public:
  explicit HashMarker(bool is_widened) : is_widened_(is_widened) {}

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
    bool is_counted = false;  ///< It is made from constants and small counters alone, so its bounds are close.
  };

  Stmt mark_fields(const Stmt& stmt, const Facts& facts) {
    if (const auto* let = stmt.as<Let>()) {
      const Marked value = mark(let->value, facts, Use::Value);
      variables_[let->variable.get()] = {let->variable, value.is_hash, value.is_counted};
      return stmt.with(&Let::value, value.expr);
    }
    if (const auto* store = stmt.as<Store>()) {
      Element to = store->to;
      for (Expr& index : to.indices) index = mark(index, facts, Use::Address).expr;
      return {Store{to, mark(store->value, facts, Use::Value).expr}, stmt.where()};
    }
    const Use use = stmt.is<If, For, Parallel, While, Assume, Assert>() ? Use::Value : Use::Address;
    return map_fields(stmt, {.expr = [&](const Expr& expr) { return mark(expr, facts, use).expr; }});
  }

  Marked mark_leaf(const Expr& leaf, const Facts& facts) const {
    if (const auto known = variables_.find(leaf.get()); known != variables_.end()) return known->second;
    constexpr int64_t kSmall = 1 << 21;  // Bounds this low come from the program, and not from the limits of a type.
    const Interval range = leaf->op == Op::Variable ? facts.bounds(leaf) : Interval{0, 0};
    return {leaf, false, !is_widened_ && range.least > -kSmall && range.most < kSmall};
  }

  Marked mark(const Expr& expr, const Facts& facts, Use use) const {
    if (expr->operands.empty()) return mark_leaf(expr, facts);
    const bool is_step = can_overflow(expr->op) && is_linear(expr->type);
    const bool widens_address = use == Use::Address && expr->op == Op::Cast && expr->type == DType::Int64;
    const bool keeps_use = is_step || use == Use::Value || widens_address || keeps_low_bits(expr);
    const Use inner = expr->op == Op::Load ? Use::Address : keeps_use ? use : Use::Digits;
    Exprs operands;
    bool has_hash = false;
    bool is_counted = true;
    bool differs = false;
    for (const Expr& operand : expr->operands) {
      Marked marked = mark(operand, facts, inner);
      has_hash = has_hash || marked.is_hash;
      is_counted = is_counted && marked.is_counted;
      differs = differs || marked.expr.get() != operand.get();
      operands.push_back(std::move(marked.expr));
    }
    const Expr node = differs ? with_operands(expr, std::move(operands)) : expr;
    if (expr->op == Op::Load) return {node};
    const bool is_suspect = is_step && use != Use::Address &&
                            (has_hash || is_counted || scrambles(node) || (use == Use::Digits && facts.is_data(node)));
    if (!is_suspect || facts.fits(node)) return {node, has_hash, is_counted};
    return {cast(node->type, unsigned_steps(node, node->type == DType::Int32 ? DType::UInt32 : DType::UInt64)), true};
  }

  bool is_widened_;
  std::unordered_map<const ExprNode*, Marked> variables_;
};

}  // namespace

Launch mark_hashes(Launch launch, const Context& context) {
  if (launch.body) launch.body = HashMarker(may_be_huge(context.program)).visit(launch.body, context.facts(launch));
  return launch;
}

}  // namespace tegula
