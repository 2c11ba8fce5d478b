// Leaves the grid with one axis, from which the user's block indices are computed in the order that they asked for.
// So no axis meets a device's limit on y or z.
#include "passes/lower/lower.h"
#include "passes/shared/block_order.h"

namespace tegula {
namespace {

/// As `locate_block`, with whole clusters in that order. The device gives consecutive positions to a cluster.
Stmt locate_in_cluster(const Launch& launch, const Expr& position) {
  Launch clusters = launch;
  Stmts bindings;
  Expr rank = position % volume(launch.cluster);
  for (size_t axis = 0; axis < launch.grid.size(); rank = rank / launch.cluster[axis++]) {
    const int64_t width = launch.cluster[axis];
    clusters.blocks[axis] = Var("cluster");
    clusters.grid[axis] = launch.grid[axis] / width;
    const Var& index = launch.blocks[axis];
    bindings.emplace_back(Let{index, clusters.blocks[axis] * width + rank % width}, launch.where);
    bindings.emplace_back(Assume{index < launch.grid[axis]}, launch.where);
  }
  return block({locate_block(clusters, launch.order, position / volume(launch.cluster)), block(bindings)});
}

}  // namespace

Launch order_blocks(Launch launch, const Context& /*context*/) {
  if (launch.persistent) return launch;
  const Expr count = block_count(launch);
  if (launch.grid.size() > 1) {
    const Var position("block");
    const auto indices = [&] {
      return launch.cluster.empty() ? locate_block(launch, launch.order, position)
                                    : locate_in_cluster(launch, position);
    };
    launch.body = count.is(0) ? Stmt() : block({indices(), launch.body});
    launch.blocks = {position};
  }
  launch.grid = {count};
  return launch;
}

}  // namespace tegula
