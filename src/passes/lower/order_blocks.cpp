// Leaves the grid with one axis, from which the user's block indices are computed in the order that they asked for.
// So no axis meets a device's limit on y or z.
#include "passes/lower/lower.h"
#include "passes/shared/block_order.h"

namespace tegula {

Launch order_blocks(Launch launch, const Context& /*context*/) {
  if (launch.persistent) return launch;
  const Expr count = block_count(launch);
  if (launch.grid.size() > 1) {
    const Var position("block");
    launch.body = count.is(0) ? Stmt() : block({locate_block(launch, position), launch.body});
    launch.blocks = {position};
  }
  launch.grid = {count};
  return launch;
}

}  // namespace tegula
