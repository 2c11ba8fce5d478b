#include "passes/shared/opaque_tiles.h"

#include <algorithm>

#include "analysis/address.h"
#include "ir/loops.h"
#include "target/opaque_units.h"

namespace tegula {
namespace {

/// How many each warp holds.
int64_t tiles_in(const Buffer& array) {
  const MatrixTiles& facts = array->tiles.value();
  const int64_t elements = array->layout ? array->layout->slots() * facts.unit->threads : volume(constant_shape(array));
  return elements / facts.rows() / facts.columns();
}

}  // namespace

int64_t row_pitch(const Buffer& buffer) {
  return buffer->shape.back()->integer + root(buffer)->placement.padding_bytes / bytes_of(buffer->type);
}

bool is_aligned(const MatrixUnit& unit, const Element& start, int line, const Expr& stride, const Facts& facts) {
  const Buffer& owner = root(start.buffer);
  const int bytes = bytes_of(start.buffer->type);
  const int alignment = tile_alignment(unit, start.buffer->type, line);
  if (owner->order || owner->placement.swizzle_bytes != 0) return false;
  // Memory planning starts every buffer that can hold a tile on a line.
  const bool on_line = owner->scope == Scope::Shared && storage_bytes(owner) >= Placement::kLineBytes;
  return (on_line || base_alignment(owner) >= alignment) && facts.divisible(offset_of(start) * bytes, alignment) &&
         facts.divisible(stride * bytes, std::min(alignment, Placement::kChunkBytes));
}

Buffer make_warp_tiles(const Buffer& array, const Launch& launch) {
  const MatrixTiles& facts = array->tiles.value();
  const Shape shape{ceil_divide(launch.threads, facts.unit->threads), int64_t{facts.rows()} * facts.columns()};
  return changed(make_buffer(array->name + "_staging", array->type, Scope::Shared, shape, array->where),
                 [](BufferNode& node) { node.self_ordered = true; });
}

bool stays_in_registers(const Gemm& gemm, const Region& operand) {
  return &operand == &gemm.a && gemm.unit->a.registers && operand.buffer->scope == Scope::Fragment;
}

Stmt copy_own_elements(const Element& to, const Element& from, int64_t own, const SourceLocation& where) {
  const auto copy = [&](const Expr& slot) {
    const auto in = [&](const Element& tile) { return Element{tile.buffer, {tile.indices[0] * own + slot}, true}; };
    return assign(in(to), load(in(from)), where);
  };
  return repeat("slot", own, copy, For::kUnrollFully);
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
    if (view.region.buffer->scope == Scope::Fragment) {
      const Expr from = tile * (gemm.k() / gemm.unit->k) + step;
      return copy_own_elements({tiles, {tile}}, {view.region.buffer, {from}},
                               extent * gemm.unit->k / gemm.unit->threads, where);
    }
    return {MatrixLoad{.tile = {tiles, {tile}, true},
                       .start = view.at(first + tile * extent, step * gemm.unit->k),
                       .stride = row_pitch(view.region.buffer),
                       .column_major = tiles->tiles.value().column_major},
            where};
  };
  return block({{Allocate{tiles}, where}, repeat("tile", share / extent, load_tile, For::kUnrollFully)});
}

Stmt fill_tiles(const Buffer& array, const Expr& value, const SourceLocation& where) {
  const auto fill = [&](const Expr& tile) { return Stmt(MatrixFill{{array, {tile}, true}, value}, where); };
  return repeat("tile", tiles_in(array), fill, For::kUnrollFully);
}

Buffer as_warp_array(const Buffer& sums) {
  return changed(sums, [&](BufferNode& node) {
    node.scope = Scope::Local;
    node.shape = {tiles_in(sums) * sums->tiles.value().m * sums->tiles.value().n};
    node.layout.reset();
  });
}

}  // namespace tegula
