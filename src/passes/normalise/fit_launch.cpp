// Keeps what a launch says about the launches around it and about its clusters only where the target has those and the
// kernel needs them, since either holds the scheduler back.
#include "ir/traits.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {

Launch fit_launch(Launch launch, const Context& context) {
  const Target& target = context.target;
  // Waiting sooner is always right. Inside the body, it would keep a producer team from loading ahead.
  launch.waits_first = target.overlaps_launches && any_of(launch.body, waits_for_last_launch) &&
                       contains<Gemm>(launch.body) && !contains<Team>(launch.body);
  if (launch.cluster.empty() && !contains<GridDependency>(launch.body)) return launch;
  launch.body = rewrite(launch.body, [&](const Stmt& stmt) {
    if (stmt.is<GridDependency>() && !target.overlaps_launches) return Stmt();
    if (launch.waits_first && waits_for_last_launch(stmt)) return Stmt();
    if (target.has_clusters) return stmt;
    if (stmt.is<BulkCopy>()) return stmt.with(&BulkCopy::receivers, 0);
    if (!stmt.is<ClusterStep>() && !reaches_other_blocks(stmt)) return stmt;
    throw UnsupportedError(stmt.where(), "on {}, the blocks of a cluster cannot reach each other", target.name)
        .hint("use cpu or cuda:sm_90a, or pass the data between two launches");
  });
  const bool needs_cluster = contains<ClusterStep, Foreign>(launch.body) || any_of(launch.body, reaches_other_blocks);
  if (!target.has_clusters || !needs_cluster) launch.cluster.clear();
  return launch;
}

}  // namespace tegula
