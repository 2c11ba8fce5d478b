// Moves a loop's last products on an opaque unit past the barrier that follows them. Their operands are in registers by
// then, so the unit works while the threads refill shared memory.
//
//   load tiles; multiply; barrier; refill   =>   load tiles; barrier; refill; multiply
#include <algorithm>

#include "analysis/effects.h"
#include "passes/passes.h"

namespace tegula {
namespace {

bool only_multiplies_tiles(const Stmt& stmt) {
  return !any_of(stmt, [](const Stmt& inner) {
    return inner.is<MatrixMultiply>() ? !inner.as<MatrixMultiply>()->c.buffer->tiles : !inner.is<For>();
  });
}

Stmt sink(const For& loop, const Stmt& stmt) {
  Stmts body = statements_of(loop.body);
  const auto last = std::find_if(body.rbegin(), body.rend(), only_multiplies_tiles);
  if (last == body.rend() || last == body.rbegin() || !last.base()->is<Barrier>()) return stmt;
  const Stmt rest = block({last.base(), body.end()});
  if (contains<Jump>(rest) || effects_of(rest).conflicts(effects_of(*last))) return stmt;
  std::rotate(last.base() - 1, last.base(), body.end());
  return stmt.with(&For::body, block(body));
}

}  // namespace

Launch sink_products(Launch launch, const Context& /*context*/) {
  if (contains<MatrixLoad>(launch.body)) launch.body = rewrite_each<For>(launch.body, sink);
  return launch;
}

}  // namespace tegula
