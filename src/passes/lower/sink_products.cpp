// Leaves a loop's last products to the next iteration. Their operands are in registers, so they need
// not hold up the barriers, and they keep the unit busy while that iteration's first operands arrive.
//
//   for k: barrier; load 0; multiply 0; load 1; multiply 1
//   =>  1 = zeros; for k: { barrier; load 0; multiply 1; multiply 0; load 1 }; multiply 1
#include <algorithm>

#include "analysis/effects.h"
#include "ir/traits.h"
#include "passes/lower/lower.h"
#include "passes/lower/lowering.h"

namespace tegula {
namespace {

/// Whether it only adds products to sums, in loops of constant extents.
bool only_multiplies(const Stmt& stmt) {
  return contains<MatrixMultiply>(stmt) && !any_of(stmt, [](const Stmt& inner) {
           if (const auto* product = inner.as<MatrixMultiply>())
             return (product->unit && product->unit->asynchronous) || product->addend;
           return !inner.is<For>() || !inner.as<For>()->extent.constant();
         });
}

/// Copies into a ring's other slots take long to issue. Moves those that follow the range's last barrier to its end.
void start_copies_last(Stmts::iterator first, Stmts::iterator end) {
  const auto orders = [](const Stmt& one) {
    return any_of(one, [](const Stmt& inner) {
      const Traits traits = traits_of(inner);
      return traits.signals != Peers::None || traits.step == Traits::Step::Drains;
    });
  };
  const auto copies = std::find_if(std::reverse_iterator(end), std::reverse_iterator(first), orders).base();
  const auto commit = std::find_if(copies, end, [](const Stmt& one) { return one.is<Commit>(); });
  if (commit == end) return;
  const Stmt moved = block({copies, commit});
  const auto does_more = [](const Stmt& one) {
    return one.is<Move>() ? one.as<Move>()->instruction != CopyInstruction::Asynchronous
                          : !one.is<Block, If, For, Let, Assume>();
  };
  if (any_of(moved, does_more) || std::any_of(copies, commit, [](const Stmt& one) { return one.is<Let>(); })) return;
  std::rotate(copies, commit + 1, end);
}

Stmt sink(const For& loop, const Stmt& stmt) {
  Stmts body = statements_of(loop.body);
  const auto last = std::find_if(body.rbegin(), body.rend(), contains<MatrixMultiply>);
  if (last == body.rend() || !only_multiplies(*last) || uses(*last, loop.variable) || contains<Jump>(loop.body))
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
    before.insert(before.end(), {one, clear_registers(allocate->buffer, one.where())});
    return true;
  });
  const auto stop = std::ranges::find_if(
      body, [&](const Stmt& one) { return contains<MatrixMultiply>(one) || effects_of(one).conflicts(effects); });
  const auto is_barrier = [](const Stmt& one) {
    return one.is<Barrier>() && one.as<Barrier>()->span == Barrier::Span::Team;
  };
  if (outlive != effects.writes || std::none_of(body.begin(), stop, is_barrier)) return stmt;
  const auto after_products = body.insert(stop, products) + 1;
  start_copies_last(body.begin(), after_products);
  return block({block(before), stmt.with(&For::body, block(body)), duplicate(products)});
}

}  // namespace

Launch sink_products(Launch launch, const Context& /*context*/) {
  launch.body = rewrite_each<For>(launch.body, sink);
  return launch;
}

}  // namespace tegula
