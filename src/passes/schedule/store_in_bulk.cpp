// Where the user has divided a block into teams, gives their copies from shared to global memory to the bulk copy
// engine. Such a team is often one warp with few registers, for which moving a tile itself would take long.
//
//   copy(tile, X[...])   =>   bulk_copy(tile, X[...]); wait
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/schedule/schedule.h"
#include "passes/shared/bulk_copies.h"

namespace tegula {
namespace {

/// The copy as a loop that is slow, but needs hardly any code or registers.
Stmt element_by_element(const Copy& copy, int threads, const SourceLocation& where) {
  const Shape shape = copy.to.squeezed();
  const Var round("round");
  const auto move = [&](const Exprs& thread) {
    const Expr number = round * threads + thread.front();
    const Exprs at = unravel(number, shape);
    return when(number < volume(shape), assign(copy.to.at(at), load(copy.from.at(at)), where));
  };
  return {For{round, ceil_divide(volume(shape), threads), parallel({threads}, move, where), For::Kind::Independent, 1},
          where};
}

}  // namespace

Launch store_in_bulk(Launch launch, const Context& context) {
  if (!context.target.has(CopyInstruction::Bulk) || !any_of(launch.body, waits_for_team)) return launch;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* copy = stmt.as<Copy>();
    if (!copy || copy->to.buffer->scope != Scope::Global || site.team.count == launch.threads) return stmt;
    // The engine clips a box at the far edges of a tensor, but cannot start before it, or at any place in a row.
    Copy inside = *copy;
    Expr starts_inside = boolean(true);
    for (Expr& start : inside.to.starts) {
      if (site.facts.bounds(start).least >= 0) continue;
      starts_inside = both(starts_inside, start >= 0);
      start = maximum(start, integer(0, start->type));
    }
    const int step = context.target.bulk.alignment / bytes_of(copy->to.buffer->type);
    if (Expr& column = inside.to.starts.back(); !site.facts.divisible(column, step)) {
      starts_inside = both(starts_inside, equal(column % step, 0));
      column = column / step * step;
    }
    if (site.facts.prove(negation(starts_inside)) || !bulk_obstacle(inside, site.facts, context).empty()) return stmt;
    const SourceLocation& where = stmt.where();
    const Stmt store =
        block({{BulkCopy{inside.from, inside.to, inside.eviction}, where}, {Wait{Queue::Stores}, where}});
    return when(starts_inside, store, element_by_element(*copy, site.team.count, where));
  });
  return launch;
}

}  // namespace tegula
