// Leaves the grid with one axis, from which the user's block indices are computed in the order that they asked for.
// So no axis meets a device's limit on y or z.
#include "passes/lower/lower.h"
#include "passes/shared/block_order.h"

namespace tegula {
namespace {

/// A block's number is never negative, nor is an extent zero where a block runs. So one unsigned division, with no
/// test around it, gives both the quotient and the remainder. That counts where a block has little else to do.
Stmt divide_unsigned(const Stmt& bindings, const Var& position) {
  return rewrite_exprs(bindings, [&](const Expr& node) {
    const bool divides = node->op == Op::FloorDivide || node->op == Op::FloorModulo;
    if (!divides || node->type != DType::Int32 || node->operands[1].constant() || !uses(node->operands[0], position))
      return node;
    const Expr whole = cast(DType::UInt32, node->operands[0]);
    const Expr extent = cast(DType::UInt32, node->operands[1]);
    const Expr quotient = binary(Op::TruncDivide, whole, maximum(extent, 1));
    return cast(DType::Int32, node->op == Op::FloorDivide ? quotient : whole - quotient * extent);
  });
}

}  // namespace

Launch order_blocks(Launch launch, const Context& /*context*/) {
  if (launch.persistent) return launch;
  const Expr count = block_count(launch);
  if (launch.grid.size() > 1) {
    const Var position("block");
    launch.body =
        count.is(0) ? Stmt() : block({divide_unsigned(locate_block(launch, position), position), launch.body});
    launch.blocks = {position};
  }
  launch.grid = {count};
  return launch;
}

}  // namespace tegula
