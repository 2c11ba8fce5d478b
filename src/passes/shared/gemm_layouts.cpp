#include "passes/shared/gemm_layouts.h"

#include <algorithm>
#include <utility>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

Digits followed_by(Digits digits, const Digits& more) {
  digits.insert(digits.end(), more.begin(), more.end());
  return digits;
}

bool is_placed_as(const Buffer& buffer, const IndexMap& order, const Placement& placement) {
  const auto [rows, columns] = tile_shape(buffer);
  const Exprs axes(order.axes.begin(), order.axes.end());
  const auto offsets = evaluate(order.offset, all_points(axes, constant_shape(buffer)), rows * columns);
  for (int64_t at = 0; offsets && at < rows * columns; ++at) {
    if ((*offsets)[at] != placement.offset(at / columns, at % columns, rows, columns, bytes_of(buffer->type)))
      return false;
  }
  return offsets.has_value();
}

}  // namespace

OperandView::OperandView(const Gemm& gemm, Role role)
    : region(role == Role::A ? gemm.a : gemm.b),
      k_major(role == Role::A ? !gemm.transpose_a : gemm.transpose_b),
      outer(role == Role::A ? gemm.m() : gemm.n()),
      groups(role == Role::A ? gemm.groups_m : gemm.groups_n),
      spread((role == Role::A && gemm.pattern) || gemm.packed ? 2 : 1) {}

bool accepts(const MatrixUnit& unit, const MatrixUnit::Types& types) {
  return std::ranges::find(unit.types, types) != unit.types.end();
}

const MatrixUnit::Operand& operand_of(const MatrixUnit& unit, Role role) { return role == Role::A ? unit.a : unit.b; }

bool reads_in_place(const Gemm& gemm, Role role) {
  return gemm.unit && operand_of(*gemm.unit, role).shared_k_major &&
         OperandView(gemm, role).region.buffer->scope == Scope::Shared;
}

bool reads_twin(const Gemm& gemm, Role role) {
  return gemm.unit->in_tensor_memory && role == Role::A && gemm.a.buffer->scope == Scope::Fragment && !gemm.transpose_a;
}

int instruction_height(const Gemm& gemm) { return gemm.unit->in_tensor_memory ? band_rows(gemm.m()) : gemm.unit->m; }

int instruction_width(const Gemm& gemm) {
  int width = gemm.unit->widest_n;
  const int64_t share = gemm.unit->in_tensor_memory ? gemm.n() : gemm.n() / gemm.groups_n;
  while (share % width != 0) width -= gemm.unit->n;
  return width;
}

Layout accumulator_layout(const Gemm& gemm, int first_thread) {
  const MatrixUnit& unit = *gemm.unit;
  if (unit.in_tensor_memory)
    return tensor_layout({gemm.m(), gemm.n()}, gemm.c.buffer->type, gemm.groups_m, gemm.groups_n, first_thread);
  const int64_t rows = gemm.m() / gemm.groups_m;
  const int64_t columns = gemm.n() / gemm.groups_n;
  return {{gemm.m(), gemm.n()},
          followed_by(unit.c.thread, {{gemm.groups_m, kRow, rows}, {gemm.groups_n, kColumn, columns}}),
          followed_by(unit.c.slot, {{columns / unit.n, kColumn, unit.n}, {rows / unit.m, kRow, unit.m}}),
          first_thread};
}

Layout operand_layout(const Gemm& gemm, Role role, int64_t k, int first_thread) {
  const MatrixUnit& unit = *gemm.unit;
  if (unit.in_tensor_memory)
    return tensor_layout({gemm.m(), k}, gemm.a.buffer->type, gemm.groups_m, gemm.groups_n, first_thread);
  const OperandView view(gemm, role);
  const MatrixUnit::Lanes& lanes = operand_of(unit, role).registers.value();
  const bool left = role == Role::A;
  const int outer_axis = left ? kRow : kColumn;
  const int64_t share = view.outer / view.groups;
  const int64_t step = left ? unit.m : unit.n;
  const Digit own{view.groups, outer_axis, share};
  Digits thread = followed_by(lanes.thread, left ? Digits{own, {gemm.groups_n}} : Digits{{gemm.groups_m}, own});
  Digits slot =
      followed_by(lanes.slot, {{k / unit.k, 1 - outer_axis, unit.k / view.spread}, {share / step, outer_axis, step}});
  if (view.k_major != left) {
    for (Digits* digits : {&thread, &slot}) {
      for (Digit& digit : *digits) digit.axis = digit.axis == Digit::kReplica ? digit.axis : 1 - digit.axis;
    }
  }
  const int64_t depth = k / view.spread;
  return {view.k_major ? Shape{view.outer, depth} : Shape{depth, view.outer}, thread, slot, first_thread};
}

Layout pattern_layout(const Gemm& gemm, int first_thread) {
  const MatrixUnit& unit = *gemm.unit;
  const MatrixUnit::Lanes& lanes = unit.pattern.value();
  const int64_t rows = gemm.m() / gemm.groups_m;
  const int64_t steps = gemm.k() / unit.k;
  const int64_t pieces = unit.k / gemm.sparse_group() / 4;
  return {{gemm.m(), steps * pieces},
          followed_by(lanes.thread, {{gemm.groups_m, kRow, rows}, {gemm.groups_n}}),
          followed_by(lanes.slot, {{steps, kColumn, pieces}, {rows / unit.m, kRow, unit.m}}),
          first_thread};
}

bool can_read_swizzled(const Gemm& gemm, Role role, int swizzle_bytes, const Facts& facts) {
  const OperandView view(gemm, role);
  const Buffer& buffer = view.region.buffer;
  const MatrixUnit::Operand& operand = operand_of(*gemm.unit, role);
  if (swizzle_bytes == 0 || !(view.k_major ? operand.shared_k_major : operand.shared_mn_major)) return false;
  if (!same(buffer->shape.back(), root(buffer)->shape.back())) return false;

  Exprs row_start = view.region.starts;
  row_start.back() = 0;
  const int64_t columns = tile_shape(buffer).columns;
  if (!facts.divisible(row_major(row_start, constant_shape(buffer)), columns * Placement::kSwizzleRows)) return false;
  const int64_t panel = swizzle_bytes / bytes_of(buffer->type);
  const int64_t depth = gemm.unit->k / view.spread;
  if (view.k_major) return depth <= panel && facts.divisible(view.region.starts.back(), depth);
  // Every instruction must start at the start of a panel.
  const int64_t step = role == Role::A ? instruction_height(gemm) : instruction_width(gemm) / (gemm.paired ? 2 : 1);
  return facts.divisible(view.region.starts.back(), panel) && step % panel == 0;
}

BufferSet punned_buffers(const Stmt& body) {
  BufferSet punned;
  walk(body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      const bool by_pointer = stmt.is<Foreign, TensorSpread>() && !root(access.buffer)->order;
      if (by_pointer || access.buffer->type != root(access.buffer)->type) punned.insert(root(access.buffer));
    }
  });
  return punned;
}

std::vector<Placement> possible_placements(const Buffer& buffer, const BufferSet& punned) {
  const auto [rows, columns] = tile_shape(buffer);
  std::vector<Placement> placements;
  const int widest =
      punned.contains(buffer) ? 0 : Placement::widest(rows, columns * bytes_of(buffer->type)).swizzle_bytes;
  for (int bytes = widest; bytes > Placement::kChunkBytes; bytes /= 2) placements.push_back({bytes});
  placements.push_back({});
  if (buffer->order) {
    std::erase_if(placements, [&](const Placement& one) { return !is_placed_as(buffer, *buffer->order, one); });
  }
  return placements;
}

bool is_plain_fragment(const Region& region) {
  return region.buffer->scope == Scope::Fragment && !region.buffer->base && region.extents.size() == 2 &&
         region.is_whole();
}

Stmt stage(Region& matrix, Scope scope, const SourceLocation& where, const std::optional<Layout>& layout) {
  const Shape shape(matrix.extents.end() - 2, matrix.extents.end());
  const Buffer plain = make_buffer(matrix.buffer->name + "_tile", matrix.buffer->type, scope, shape, where);
  const Region to = Region::whole(changed(plain, [&](BufferNode& node) { node.layout = layout; }));
  return {Copy{.from = std::exchange(matrix, to), .to = to}, where};
}

Stmt accumulate_in(const Buffer& sums, const Stmt& gemm) {
  const Gemm& node = *gemm.as<Gemm>();
  const Region whole = Region::whole(sums);
  return block({when(negation(node.clear), {Copy{.from = node.c, .to = whole}, gemm.where()}),
                gemm.with(&Gemm::c, whole),
                {Copy{.from = whole, .to = node.c}, gemm.where()}});
}

}  // namespace tegula
