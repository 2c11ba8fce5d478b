// Drops a shared tile that only carries part of a global tensor to matrix units, where they are faster without it or
// shared memory is short.
//
//   copy(A[i, k], a); gemm(a, b, c)   =>   gemm(A[i : i + m, k : k + n], b, c)
//
// The tensor must not change during the launch, since it is now read later than the user said.
#include <algorithm>

#include "analysis/effects.h"
#include "passes/select/select.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/in_place_calls.h"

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
  Bypass(const BufferSet& tiles, const Effects& effects, const Context& context)
      : tiles_(tiles), effects_(effects), context_(context), needs_room_(context.budget.is_short()) {}

  /// `stmt` without the copies to the tiles that could be bypassed.
  Stmt apply(const Stmt& stmt) {
    Stmts kept;
    BufferSet filled;
    for (const Stmt& current : statements_of(stmt)) {
      if (const auto* copy = current.as<Copy>(); copy && is_staging(*copy)) {
        sources_.insert_or_assign(copy->to.buffer, as_matrix(copy->from));
        filled.insert(copy->to.buffer);
        continue;
      }
      const Effects own = effects_of(current);
      const BufferSet overwritten = overwritten_inputs(own, context_);
      std::erase_if(sources_, [&](const auto& entry) {
        return own.writes.contains(entry.first) || overwritten.contains(root(entry.second.buffer));
      });
      kept.push_back(current.is<Gemm>()
                         ? redirect(current)
                         : map_fields(current, {.stmt = [&](const Stmt& inner) { return apply(inner); }}));
    }
    for (const Buffer& tile : filled) sources_.erase(tile);
    return block(kept);
  }

 private:
  bool is_staging(const Copy& copy) const {
    const Buffer& tensor = copy.from.buffer;
    return tiles_.contains(copy.to.buffer) && copy.to.is_whole() && copy.to.squeezed() == copy.to.extents &&
           !copy.layout && tensor->scope == Scope::Global && tensor->type == copy.to.buffer->type &&
           !effects_.clobbers(tensor) &&
           std::ranges::none_of(copy.from.starts, [](const Expr& start) { return start->reads_memory; });
  }

  Stmt redirect(const Stmt& stmt) const {
    Gemm gemm = *stmt.as<Gemm>();
    for (Region* operand : {&gemm.a, &gemm.b}) {
      if (!sources_.contains(operand->buffer) || gemm.unit->opaque || !(needs_room_ || gemm.unit->prefers_global))
        continue;
      const Region& source = sources_.at(operand->buffer);
      Region part{source.buffer, source.at(operand->starts[0], operand->starts[1]).indices, source.extents};
      std::ranges::copy(operand->extents, part.extents.end() - 2);
      *operand = std::move(part);
    }
    return {std::move(gemm), stmt.where()};
  }

  const BufferSet& tiles_;
  const Effects& effects_;
  const Context& context_;
  bool needs_room_;
  std::map<Buffer, Region, BufferOrder> sources_;  ///< What tiles are known to hold.
};

}  // namespace

Launch read_operands_directly(Launch launch, const Context& context) {
  if (!context.target.global_operands || !contains<Gemm>(launch.body)) return launch;
  const Effects effects = effects_of(launch.body);
  const bool needs_room = context.budget.is_short();
  BufferSet tiles = effects.reads;
  std::erase_if(tiles, [&](const Buffer& tile) {
    return tile->scope != Scope::Shared || tile->shape.size() != 2 || !effects.writes.contains(tile);
  });
  // A tile that is still needed after a trial keeps all its copies.
  for (const Buffer& needed : buffers_in(Bypass(tiles, effects, context).apply(launch.body))) tiles.erase(needed);
  launch.body = Bypass(tiles, effects, context).apply(launch.body);
  for (const Buffer& tile : tiles) {
    context.report.copies.push_back({tile->where, tile->name, "dropped",
                                     needs_room ? "shared memory is short, so the matrix unit reads global memory"
                                                : "the matrix unit is faster on global memory"});
  }
  return launch;
}

}  // namespace tegula
