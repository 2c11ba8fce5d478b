// Folds a zero fill into the GEMM that next touches the same tile.
//
//   fill(s, 0); copy(K[t], k); gemm(q, k, s)   =>   copy(K[t], k); gemm(q, k, s, clear)
//
// It runs again after `skip_masks`, which leaves such a fill on one side of a branch where a mask came before the GEMM.
#include "passes/shared/fold_clears.h"
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"

namespace tegula {
namespace {

Stmt fold_in(const Block& sequence, const Dependence& on_thread) {
  Stmts body = sequence.body;
  std::map<Buffer, Stmt*, BufferOrder> clears;  // Of the tiles that nothing has touched since.
  for (Stmt& stmt : body) {
    const auto* gemm = stmt.as<Gemm>();
    const Effects effects = effects_of(stmt);
    if (gemm && clears.contains(gemm->c.buffer) && gemm->c.is_whole() && root(gemm->a.buffer) != gemm->c.buffer &&
        root(gemm->b.buffer) != gemm->c.buffer) {
      Stmt& clear = *clears[gemm->c.buffer];
      const auto* branch = clear.as<If>();
      stmt = stmt.with(&Gemm::clear, branch ? either(branch->condition, gemm->clear) : boolean(true));
      clear = branch && branch->otherwise ? when(negation(branch->condition), branch->otherwise) : Stmt();
    }
    if (jumps_out(stmt)) clears.clear();
    for (const Buffer& buffer : effects.reads) clears.erase(buffer);
    for (const Buffer& buffer : effects.writes) clears.erase(buffer);
    const auto* branch = stmt.as<If>();
    const bool agrees = branch && !branch->condition->reads_memory && !on_thread.of(branch->condition);
    if (const Buffer tile = cleared_by(agrees ? branch->then : stmt)) clears[tile] = &stmt;
  }
  return block(body);
}

}  // namespace

Launch fold_clears(Launch launch, const Context& /*context*/) {
  if (!contains<Gemm>(launch.body)) return launch;
  const Dependence on_thread = Dependence::on_thread(launch);
  launch.body = rewrite_each<Block>(launch.body,
                                    [&](const Block& sequence, const Stmt&) { return fold_in(sequence, on_thread); });
  return launch;
}

}  // namespace tegula
