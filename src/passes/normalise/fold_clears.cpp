// Folds a zero fill into the GEMM that next touches the same tile.
//
//   fill(s, 0); copy(K[t], k); gemm(q, k, s)   =>   copy(K[t], k); gemm(q, k, s, clear)
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "passes/passes.h"

namespace tegula {
namespace {

Stmt fold_in(const Block& sequence, const Stmt& /*stmt*/) {
  Stmts body = sequence.body;
  std::map<Buffer, Stmt*, BufferOrder> clears;  // Of the tiles that nothing has touched since.
  for (Stmt& stmt : body) {
    const auto* gemm = stmt.as<Gemm>();
    const Effects effects = effects_of(stmt);
    if (gemm && clears.contains(gemm->c.buffer) && gemm->c.is_whole() && root(gemm->a.buffer) != gemm->c.buffer &&
        root(gemm->b.buffer) != gemm->c.buffer) {
      *clears[gemm->c.buffer] = {};
      stmt = stmt.with(&Gemm::clear, boolean(true));
    }
    if (jumps_out(stmt)) clears.clear();
    for (const Buffer& buffer : effects.reads) clears.erase(buffer);
    for (const Buffer& buffer : effects.writes) clears.erase(buffer);
    if (const Buffer tile = cleared_by(stmt)) clears[tile] = &stmt;
  }
  return block(body);
}

}  // namespace

Launch fold_clears(Launch launch, const Context& /*context*/) {
  if (contains<Gemm>(launch.body)) launch.body = rewrite_each<Block>(launch.body, fold_in);
  return launch;
}

}  // namespace tegula
