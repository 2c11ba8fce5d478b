// Leaves a loop's last products on an opaque unit to the next iteration. Their operands are in registers, so they need
// not hold up the barriers, and they keep the unit busy while that iteration's first operands arrive.
//
//   for k: barrier; load 0; multiply 0; load 1; multiply 1
//   =>  1 = zeros; for k: { barrier; load 0; multiply 1; multiply 0; load 1 }; multiply 1
#include <algorithm>

#include "analysis/effects.h"
#include "passes/passes.h"
#include "passes/units/opaque_tiles.h"

namespace tegula {
namespace {

/// Whether it only adds products of tiles to sums, in loops of constant extents.
bool only_multiplies_tiles(const Stmt& stmt) {
  return contains<MatrixMultiply>(stmt) && !any_of(stmt, [](const Stmt& inner) {
           if (const auto* product = inner.as<MatrixMultiply>()) return !product->c.buffer->tiles || product->addend;
           return !inner.is<For>() || !inner.as<For>()->extent.constant();
         });
}

Stmt sink(const For& loop, const Stmt& stmt) {
  Stmts body = statements_of(loop.body);
  const auto last = std::find_if(body.rbegin(), body.rend(), contains<MatrixMultiply>);
  if (last == body.rend() || !only_multiplies_tiles(*last) || uses(*last, loop.variable) || contains<Jump>(loop.body))
    return stmt;
  const Stmt products = *last;
  const Effects effects = effects_of(products);
  const Stmt rest = block({last.base(), body.end()});
  if (effects_of(rest).conflicts(effects)) return stmt;
  body.erase(last.base() - 1);

  // The operands must be the iteration's own, and the sums must outlive it.
  Stmts before;
  BufferSet outlive = buffers_in(products);
  std::erase_if(body, [&](const Stmt& one) {
    const auto* allocate = one.as<Allocate>();
    if (!allocate || outlive.erase(allocate->buffer) == 0) return false;
    before.insert(before.end(), {one, fill_tiles(allocate->buffer, number(0, allocate->buffer->type), one.where())});
    return true;
  });
  const auto stop = std::ranges::find_if(
      body, [&](const Stmt& one) { return contains<MatrixMultiply>(one) || effects_of(one).conflicts(effects); });
  const auto is_barrier = [](const Stmt& one) {
    return one.is<Barrier>() && one.as<Barrier>()->span == Barrier::Span::Team;
  };
  if (outlive != effects.writes || std::none_of(body.begin(), stop, is_barrier)) return stmt;
  body.insert(stop, products);
  return block({block(before), stmt.with(&For::body, block(body)), duplicate(products)});
}

}  // namespace

Launch sink_products(Launch launch, const Context& /*context*/) {
  if (contains<MatrixLoad>(launch.body)) launch.body = rewrite_each<For>(launch.body, sink);
  return launch;
}

}  // namespace tegula
