// Drops a shared tile that only carries part of a global tensor to matrix units, where they are faster without it or
// shared memory is short.
//
//   copy(A[i, k], a); gemm(a, b, c)   =>   gemm(A[i : i + m, k : k + n], b, c)
//
// The tensor must not change during the launch, since it is now read later than the user said.
#include <algorithm>

#include "analysis/effects.h"
#include "passes/passes.h"
#include "passes/units/gemm_layouts.h"

namespace tegula {
namespace {

/// The same box, as a matrix: if its two long axes are not the last, in a view that has them there.
Region as_matrix(const Region& box) {
  std::vector<size_t> order(box.extents.size());
  for (size_t axis = 0; axis < order.size(); ++axis) order[axis] = axis;
  std::stable_partition(order.begin(), order.end(), [&](size_t axis) { return box.extents[axis] == 1; });
  if (std::ranges::is_sorted(order)) return box;
  const Exprs strides = strides_of(box.buffer);
  BufferNode view{
      .name = box.buffer->name, .type = box.buffer->type, .base = root(box.buffer), .outside = box.buffer->outside};
  Region matrix;
  for (const size_t axis : order) {
    view.shape.push_back(box.buffer->shape[axis]);
    view.strides.push_back(strides[axis]);
    matrix.starts.push_back(box.starts[axis]);
    matrix.extents.push_back(box.extents[axis]);
  }
  matrix.buffer = make_buffer(std::move(view));
  return matrix;
}

class Bypass {
 public:
  Bypass(const Buffer& tile, const Effects& effects, bool needs_room)
      : tile_(tile), effects_(effects), needs_room_(needs_room) {}

  /// `stmt` without the copies to the tile that could be bypassed. `source` is what the tile is known to hold.
  Stmt apply(const Stmt& stmt, std::optional<Region> source) const {
    Stmts kept;
    for (const Stmt& current : statements_of(stmt)) {
      if (const auto* copy = current.as<Copy>(); copy && is_staging(*copy)) {
        source = as_matrix(copy->from);
        continue;
      }
      if (effects_of(current).writes.contains(tile_)) source.reset();
      kept.push_back(current.is<Gemm>() && source
                         ? redirect(current, *source)
                         : map_fields(current, {.stmt = [&](const Stmt& inner) { return apply(inner, source); }}));
    }
    return block(kept);
  }

 private:
  bool is_staging(const Copy& copy) const {
    const Buffer& tensor = copy.from.buffer;
    return copy.to.buffer == tile_ && copy.to.is_whole() && copy.to.squeezed() == copy.to.extents &&
           !copy.asynchronous && !copy.layout && tensor->scope == Scope::Global && tensor->type == tile_->type &&
           !effects_.clobbers(tensor) &&
           std::ranges::none_of(copy.from.starts, [](const Expr& start) { return start->reads_memory; });
  }

  Stmt redirect(const Stmt& stmt, const Region& source) const {
    Gemm gemm = *stmt.as<Gemm>();
    for (Region* operand : {&gemm.a, &gemm.b}) {
      if (operand->buffer != tile_ || gemm.unit->opaque || !(needs_room_ || gemm.unit->prefers_global)) continue;
      Region part{source.buffer, source.at(operand->starts[0], operand->starts[1]).indices, source.extents};
      std::ranges::copy(operand->extents, part.extents.end() - 2);
      *operand = std::move(part);
    }
    return {std::move(gemm), stmt.where()};
  }

  const Buffer& tile_;
  const Effects& effects_;
  bool needs_room_;
};

}  // namespace

Launch read_operands_directly(Launch launch, const Context& context) {
  if (!context.target.global_operands || !contains<Gemm>(launch.body)) return launch;
  const Effects effects = effects_of(launch.body);
  const bool needs_room = context.most_scratch_bytes != INT64_MAX;
  for (const Buffer& tile : effects.reads) {
    if (tile->scope != Scope::Shared || tile->shape.size() != 2 || !effects.writes.contains(tile)) continue;
    const Stmt body = Bypass(tile, effects, needs_room).apply(launch.body, std::nullopt);
    if (buffers_in(body).contains(tile)) continue;
    launch.body = body;
    context.report.copies.push_back({tile->where, tile->name, "dropped",
                                     needs_room ? "shared memory is short, so the matrix unit reads global memory"
                                                : "the matrix unit is faster on global memory"});
  }
  return launch;
}

}  // namespace tegula
