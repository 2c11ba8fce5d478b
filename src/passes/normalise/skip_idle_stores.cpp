// Leaves out a store to a local array where it would put back what the element holds.
//
//   kept[count] = wanted ? x : kept[count]   =>   if wanted: kept[count] = x
//
// Code that gathers into an array is written so, and its count then stands past the end once the array is full. That
// is harmless on a device, so this runs before anything checks the index.
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {

/// Whether `value` is the stored element, perhaps as an integer of a wider type.
static bool is_old_value(const Expr& value, const Element& stored) {
  const bool widens = value->op == Op::Cast && is_integer(value->type) && is_integer(stored.buffer->type) &&
                      bits_of(value->type) >= bits_of(stored.buffer->type);
  return same(widens ? value->operands[0] : value, load(stored));
}

Launch skip_idle_stores(Launch launch, const Context& /*context*/) {
  launch.body = rewrite_each<Store>(launch.body, [](const Store& store, const Stmt& stmt) {
    const Expr& choice = store.value->op == Op::Cast ? store.value->operands[0] : store.value;
    if (store.to.buffer->scope != Scope::Local || choice->op != Op::Select || !store.to.indices.back()->reads_memory)
      return stmt;
    const Exprs& parts = choice->operands;
    const auto only = [&](const Expr& value) { return assign(store.to, value, stmt.where()); };
    if (is_old_value(parts[2], store.to)) return when(parts[0], only(parts[1]));
    return is_old_value(parts[1], store.to) ? when(negation(parts[0]), only(parts[2])) : stmt;
  });
  return launch;
}

}  // namespace tegula
