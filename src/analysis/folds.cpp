#include "analysis/folds.h"

#include <algorithm>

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
  // A sum may be taken in a wider type of the same kind, and rounded or wrapped as it is stored.
  const DType wide = store.value->op == Op::Cast ? store.value->operands[0]->type : DType::Bool;
  const bool is_rounded = is_float(type) && is_float(wide);
  const bool is_wrapped = is_integer(type) && is_integer(wide) && bits_of(wide) >= bits_of(type);
  const Expr& value = is_rounded || is_wrapped ? store.value->operands[0] : store.value;
  using enum Combiner;
  for (const Combiner combiner : {Add, Max, Min, BitAnd, BitOr, BitXor}) {
    if (combiner >= BitAnd ? is_float(type) : type == DType::Bool) continue;
    if (is_wrapped && (combiner == Max || combiner == Min)) continue;
    const Expr added = contribution(value, load(store.to), combiner);
    if (added && !effects_of(added).touches(root(store.to.buffer)))
      return Update{store.to, cast(type, added), combiner};
  }
  return std::nullopt;
}

std::vector<Update> only_updates(const Stmt& body, const Buffer& buffer) {
  std::vector<Update> updates;
  const bool does_more = any_of(body, [&](const Stmt& stmt) {
    const auto is_own = [&](const Access& access) { return root(access.buffer) == buffer; };
    const auto accesses = std::ranges::count_if(own_accesses(stmt), is_own);
    if (accesses == 0) return false;
    const auto update = stmt.is<Store>() ? as_update(*stmt.as<Store>()) : std::nullopt;
    if (update) updates.push_back(*update);
    return !update || update->to.buffer != buffer || accesses != 2;
  });
  return does_more ? std::vector<Update>() : updates;
}

std::optional<Combiner> only_combines(const Stmt& body, const Buffer& buffer) {
  std::set<Combiner> combiners;
  for (const Update& update : only_updates(body, buffer)) combiners.insert(update.combiner);
  return combiners.size() == 1 ? std::optional(*combiners.begin()) : std::nullopt;
}

bool only_gathers(const Stmt& body, const Buffer& buffer) {
  if (only_combines(body, buffer)) return true;
  std::map<int64_t, Combiner> ways;
  for (const Update& update : only_updates(body, buffer)) {
    const auto place = row_major(update.to.indices, constant_shape(buffer)).constant();
    if (!place || ways.try_emplace(*place, update.combiner).first->second != update.combiner) return false;
  }
  return !ways.empty();
}

}  // namespace tegula
