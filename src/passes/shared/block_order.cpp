#include "passes/shared/block_order.h"

namespace tegula {

Expr block_count(const Launch& launch) {
  Expr count = integer(1, DType::Int64);
  __int128 known = 1;  // Three extents can overflow 64 bits.
  for (const Expr& extent : launch.grid) {
    count = count * maximum(cast(DType::Int64, extent), 0);
    known *= extent.constant().value_or(0);
  }
  if (known > INT32_MAX) {
    throw UnsupportedError(launch.where, "the grid has {} blocks, but the limit is {}", known, INT32_MAX);
  }
  return count;
}

static Stmt locate_lone_block(const Launch& launch, const Expr& position) {
  const Launch::Order& order = launch.order;
  const size_t rank = launch.grid.size();
  Exprs extents;
  for (const Expr& extent : launch.grid) extents.push_back(cast(DType::Int32, extent));
  Exprs indices(rank);
  Stmts bindings;
  const auto bind = [&](const char* name, const Expr& value) {
    const Var variable(name);
    bindings.emplace_back(Let{variable, value}, launch.where);
    return variable;
  };

  Expr rest = position;
  size_t axis = 0;
  if (order.panel > 1 && rank > 1) {
    // Blocks walk down a panel, then step across it. Every other panel runs backwards, to start on data still cached.
    const size_t across = order.by_columns ? 1 : 0;
    const size_t down = 1 - across;
    const Expr plane = extents[0] * extents[1];
    const Expr place = rank > 2 ? position % plane : position;
    const Expr tallest = minimum(extents[down], order.panel);
    const Expr panel = bind("panel", place / (extents[across] * tallest));
    const Expr within = bind("within", place % (extents[across] * tallest));
    const Expr height = (extents[down] % tallest).is(0) ? tallest : minimum(extents[down] - panel * tallest, tallest);
    const Expr step = bind("step", within / height);
    indices[down] = panel * tallest + within % height;
    indices[across] = select(equal(panel % 2, 0), step, extents[across] - 1 - step);
    rest = position / plane;
    axis = 2;
  }
  for (; axis < rank; ++axis) {
    indices[axis] = axis + 1 == rank ? rest : rest % extents[axis];
    rest = rest / extents[axis];
  }
  for (axis = 0; axis < rank; ++axis) {
    const Var& index = launch.blocks[axis];
    bindings.emplace_back(Let{index, cast(index->type, indices[axis])}, launch.where);
    bindings.emplace_back(Assume{both(index >= 0, index < launch.grid[axis])}, launch.where);
  }
  return block(bindings);
}

Stmt locate_block(const Launch& launch, const Expr& position) {
  if (launch.cluster.empty()) return locate_lone_block(launch, position);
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
  return block({locate_lone_block(clusters, position / volume(launch.cluster)), block(bindings)});
}

}  // namespace tegula
