// Spreads a loop's last products on an opaque unit over the wait for its next tiles. Their operands are in registers by
// then, so the unit works while the threads refill shared memory and load the first operands of the next iteration.
//
//   barrier; load first; ...; multiply last; barrier; refill
//     =>   ...; barrier; refill; multiply half; barrier; load first; multiply the other half
#include <algorithm>

#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/passes.h"

namespace tegula {
namespace {

bool only_multiplies_tiles(const Stmt& stmt) {
  return !any_of(stmt, [](const Stmt& inner) {
    return inner.is<MatrixMultiply>() ? !inner.as<MatrixMultiply>()->c.buffer->tiles : !inner.is<For>();
  });
}

/// Whether it only loads tiles from places in shared memory that are the same in every iteration of `loop`.
bool only_loads_tiles(const Stmt& stmt, const For& loop) {
  const auto does_more = [](const Stmt& inner) {
    const auto* transfer = inner.as<MatrixLoad>();
    if (!transfer) return !inner.is<For>();
    const auto reads = [](const Expr& index) { return index->reads_memory; };
    return transfer->start.buffer->scope != Scope::Shared || std::ranges::any_of(transfer->start.indices, reads) ||
           reads(transfer->stride);
  };
  return !any_of(stmt, does_more) && !uses(stmt, loop.variable);
}

std::pair<Stmt, Stmt> halves_of(const Stmt& products) {
  const auto* rows = products.as<For>();
  const int64_t extent = rows ? rows->extent.constant().value_or(0) : 0;
  if (extent < 2) return {{}, products};
  const auto part = [&](int64_t first, int64_t count) {
    const auto row = [&](const Expr& index) {
      return duplicate(substitute(rows->body, {{rows->variable, index + first}}));
    };
    return repeat("row", count, row, For::kUnrollFully);
  };
  return {part(0, extent / 2), part(extent / 2, extent - extent / 2)};
}

Stmt sink(const For& loop, const Stmt& stmt) {
  Stmts body = statements_of(loop.body);
  const auto last = std::find_if(body.rbegin(), body.rend(), only_multiplies_tiles);
  if (last == body.rend() || last == body.rbegin() || !last.base()->is<Barrier>() || contains<Jump>(loop.body))
    return stmt;
  const Stmt products = *last;
  const Effects effects = effects_of(products);
  if (effects_of(block({last.base(), body.end()})).conflicts(effects)) return stmt;
  body.erase(last.base() - 1);

  // The last iteration then loads tiles that nothing uses.
  Stmts allocations;
  Stmts opening;
  auto next = body.begin();
  for (; body.front().is<Barrier>() && next != body.end(); ++next) {
    if (next->is<Allocate>() && next->as<Allocate>()->buffer->tiles) {
      allocations.push_back(*next);
    } else if (opening.empty() || (only_loads_tiles(*next, loop) && !effects_of(*next).conflicts(effects))) {
      opening.push_back(*next);
    } else {
      break;
    }
  }
  if (opening.size() < 2) return stmt.with(&For::body, block({block(body), products}));
  const auto [early, late] = halves_of(products);
  return block({block(allocations), duplicate(block(opening)),
                stmt.with(&For::body, block({block({next, body.end()}), early, block(opening), late}))});
}

}  // namespace

Launch sink_products(Launch launch, const Context& /*context*/) {
  if (contains<MatrixLoad>(launch.body)) launch.body = rewrite_each<For>(launch.body, sink);
  return launch;
}

}  // namespace tegula
