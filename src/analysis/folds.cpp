#include "analysis/folds.h"

#include "analysis/effects.h"

namespace tegula {

Expr contribution(const Expr& value, const Expr& old, Combiner combiner) {
  const Op op = combine(combiner, old, old)->op;
  const auto is_old = [&](const Expr& side) { return same(side->op == Op::Cast ? side->operands[0] : side, old); };
  const bool subtracts = op == Op::Add && value->op == Op::Subtract;
  if (value->op != op && !subtracts) return {};
  for (int side = 0; side < (subtracts ? 1 : 2); ++side) {
    const Expr& inner = value->operands[side];
    Expr other = subtracts ? unary(Op::Negate, value->operands[1]) : value->operands[1 - side];
    if (is_old(inner)) return other;
    if (const Expr rest = contribution(inner, old, combiner)) return combine(combiner, rest, other);
  }
  return {};
}

std::optional<Update> as_update(const Store& store) {
  const DType type = store.to.buffer->type;
  // A sum may be taken in a wider type of the same kind, and rounded as it is stored.
  const bool is_rounded = store.value->op == Op::Cast && is_float(type) && is_float(store.value->operands[0]->type);
  const Expr& value = is_rounded ? store.value->operands[0] : store.value;
  using enum Combiner;
  for (const Combiner combiner : {Add, Max, Min, BitAnd, BitOr, BitXor}) {
    if (combiner >= BitAnd ? is_float(type) : type == DType::Bool) continue;
    const Expr added = contribution(value, load(store.to), combiner);
    if (added && !effects_of(added).touches(root(store.to.buffer)))
      return Update{store.to, cast(type, added), combiner};
  }
  return std::nullopt;
}

}  // namespace tegula
