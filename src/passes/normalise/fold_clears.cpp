// Folds a zero fill into the GEMM that next touches the same tile.
//
//   fill(s, 0); copy(K[t], k); gemm(q, k, s)   =>   copy(K[t], k); gemm(q, k, s, clear)
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "passes/passes.h"

namespace tegula {
namespace {

Stmt fold_in(const Block& sequence, const Stmt& /*stmt*/) {
  Stmts body = sequence.body;
  for (auto stmt = body.begin(); stmt != body.end(); ++stmt) {
    const Buffer tile = cleared_by(*stmt);
    if (!tile) continue;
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
