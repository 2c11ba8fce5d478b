// Folds a zero fill into the GEMM that next touches the same tile.
//
//   fill(s, 0); copy(K[t], k); gemm(q, k, s)   =>   copy(K[t], k); gemm(q, k, s, clear)
#include <algorithm>
#include <cmath>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "passes/passes.h"

namespace tegula {
namespace {

bool is_zero(const Expr& value) { return value.is(0) || (value->op == Op::Real && value->real == 0); }

Stmt fold_in(const Block& sequence, const Stmt& /*stmt*/) {
  Stmts body = sequence.body;
  for (auto stmt = body.begin(); stmt != body.end(); ++stmt) {
    const auto* fill = stmt->as<Fill>();
    if (!fill || !is_zero(fill->value) || !overwritten_by(*stmt)) continue;
    const Buffer tile = fill->to.buffer;
    const auto next = std::find_if(
        stmt + 1, body.end(), [&](const Stmt& later) { return jumps_out(later) || effects_of(later).touches(tile); });
    const auto* gemm = next == body.end() ? nullptr : next->as<Gemm>();
    if (!gemm || gemm->c.buffer != tile || !gemm->c.is_whole()) continue;
    if (root(gemm->a.buffer) == tile || root(gemm->b.buffer) == tile) continue;
    *next = next->with(&Gemm::clear, boolean(true));
    *stmt = {};
  }
  return block(body);
}

}  // namespace

Launch fold_clears(Launch launch, const Context& /*context*/) {
  launch.body = rewrite_each<Block>(launch.body, fold_in);
  return launch;
}

}  // namespace tegula
