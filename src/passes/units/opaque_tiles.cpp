#include "passes/units/opaque_tiles.h"

#include <algorithm>

#include "analysis/address.h"
#include "ir/loops.h"

namespace tegula {
namespace {

int64_t tiles_in(const Buffer& sums) {
  const MatrixTiles& facts = sums->tiles.value();
  return sums->layout.value().slots() * facts.unit->threads / facts.m / facts.n;
}

}  // namespace

int64_t row_pitch(const Buffer& buffer) {
  return buffer->shape.back()->integer + root(buffer)->placement.padding_bytes / bytes_of(buffer->type);
}

bool is_aligned(const MatrixUnit& unit, const Element& start, const Expr& stride, const Facts& facts) {
  const Buffer& owner = root(start.buffer);
  const int bytes = bytes_of(start.buffer->type);
  if (owner->order || owner->placement.swizzle_bytes != 0) return false;
  // Memory planning starts every buffer that can hold a tile on a line.
  const bool on_line = owner->scope == Scope::Shared && storage_bytes(owner) >= Placement::kLineBytes;
  return (on_line || base_alignment(owner) >= unit.alignment) &&
         facts.divisible(offset_of(start) * bytes, unit.alignment) &&
         facts.divisible(stride * bytes, std::min(unit.alignment, Placement::kChunkBytes));
}

Buffer make_warp_tiles(const Buffer& array, const Launch& launch) {
  const MatrixTiles& facts = array->tiles.value();
  const Shape shape{ceil_divide(launch.threads, facts.unit->threads), int64_t{facts.rows()} * facts.columns()};
  return changed(make_buffer(array->name + "_staging", array->type, Scope::Shared, shape, array->where),
                 [](BufferNode& node) { node.in_ring = true; });
}

Buffer operand_tiles(const Gemm& gemm, Role role) {
  const MatrixUnit& unit = *gemm.unit;
  const OperandView view(gemm, role);
  const Buffer& source = view.region.buffer;
  const MatrixTiles facts{.role = role == Role::A ? MatrixTiles::Role::Left : MatrixTiles::Role::Right,
                          .m = unit.m,
                          .n = unit.n,
                          .k = unit.k,
                          .column_major = view.k_major != (role == Role::A),
                          .unit = &unit};
  return changed(
      make_buffer(source->name + "_operand", source->type, Scope::Local, {view.outer / view.groups * unit.k}),
      [&](BufferNode& node) { node.tiles = facts; });
}

Stmt load_operand_tiles(const Gemm& gemm, Role role, const Buffer& tiles, const Expr& group, const Expr& step,
                        const SourceLocation& where) {
  const OperandView view(gemm, role);
  const int64_t share = view.outer / view.groups;
  const int extent = role == Role::A ? gemm.unit->m : gemm.unit->n;
  const Expr first = (role == Role::A ? group % gemm.groups_m : group / gemm.groups_m) * share;
  const auto load_tile = [&](const Expr& tile) -> Stmt {
    return {MatrixLoad{.tile = {tiles, {tile}, true},
                       .start = view.at(first + tile * extent, step * gemm.unit->k),
                       .stride = row_pitch(view.region.buffer),
                       .column_major = tiles->tiles.value().column_major},
            where};
  };
  return block({{Allocate{tiles}, where}, repeat("tile", share / extent, load_tile, For::kUnrollFully)});
}

Stmt fill_tiles(const Buffer& sums, const Expr& value, const SourceLocation& where) {
  const auto fill = [&](const Expr& tile) { return Stmt(MatrixFill{{sums, {tile}, true}, value}, where); };
  return repeat("tile", tiles_in(sums), fill, For::kUnrollFully);
}

Buffer as_warp_array(const Buffer& sums) {
  return changed(sums, [&](BufferNode& node) {
    node.scope = Scope::Local;
    node.shape = {tiles_in(sums) * sums->tiles.value().m * sums->tiles.value().n};
    node.layout.reset();
  });
}

}  // namespace tegula
