// Puts what an opaque unit loads and stores where it can reach it. Such a unit takes an address and a stride, so its
// shared operands are padded and never swizzled. Drivers do not check alignment, so a tile whose alignment cannot be
// proved goes by way of a buffer that has it. It follows `place_shared`, whose choice for these buffers it replaces.
#include <algorithm>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/select/select.h"
#include "passes/shared/opaque_tiles.h"
#include "target/opaque_units.h"

namespace tegula {
namespace {

/// Rows that are an odd number of chunks apart start in different banks.
Buffer placed_for_unit(const Buffer& buffer, bool pads) {
  const int64_t row = buffer->shape.back()->integer * bytes_of(buffer->type);
  const int64_t chunks = ceil_divide(row, Placement::kChunkBytes) | 1;
  return changed(buffer, [&](BufferNode& node) {
    node.order.reset();
    node.placement = {.padding_bytes = pads ? static_cast<int>(chunks * Placement::kChunkBytes - row) : 0};
  });
}

Stmt place_operands(const Stmt& body, const Target& target, bool pads) {
  BufferSet operands;
  BufferSet dense;  // The user's own strides, and views, count on rows that touch.
  walk(body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>(); is_opaque(gemm))
      operands.insert({root(gemm->a.buffer), root(gemm->b.buffer)});
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->base || stmt.is<MatrixLoad, MatrixStore, Foreign>()) dense.insert(root(access.buffer));
      if (stmt.is<MatrixLoad, MatrixStore>()) operands.insert(root(access.buffer));
    }
  });
  BufferMap placed;
  int64_t total = 0;
  for (const Buffer& buffer : buffers_in(body)) {
    if (buffer->scope != Scope::Shared) continue;
    if (operands.contains(buffer)) placed[buffer] = placed_for_unit(buffer, pads && !dense.contains(buffer));
    total += round_up(storage_bytes(placed.contains(buffer) ? placed[buffer] : buffer), Placement::kLineBytes);
  }
  return pads && total > target.shared_bytes ? place_operands(body, target, false) : replace_buffers(body, placed);
}

Stmt stage_operands_of(const Stmt& stmt, const std::function<bool(const Gemm&, const Region&)>& needs_staging,
                       bool pads) {
  Gemm gemm = *stmt.as<Gemm>();
  Stmts steps;
  for (Region* operand : {&gemm.a, &gemm.b}) {
    if (stays_in_registers(gemm, *operand) || !needs_staging(gemm, *operand)) continue;
    Copy copy = *stage(*operand, Scope::Shared, stmt.where()).as<Copy>();
    copy.to.buffer = operand->buffer = placed_for_unit(operand->buffer, pads);
    steps.emplace_back(std::move(copy), stmt.where());
  }
  steps.emplace_back(std::move(gemm), stmt.where());
  return block(steps);
}

/// A load or store by hand, through the warp's own tile of shared memory if need be.
template <class Transfer>
Stmt align_transfer(const Stmt& stmt, const Launch& launch, const Facts& facts, BufferMap& staging, Report& report) {
  Transfer transfer = *stmt.as<Transfer>();
  const Buffer& array = transfer.tile.buffer;
  const MatrixTiles& tiles = array->tiles.value();
  const int line = transfer.column_major ? tiles.rows() : tiles.columns();
  if (is_aligned(*tiles.unit, transfer.start, line, transfer.stride, facts)) return stmt;
  const SourceLocation& where = stmt.where();
  constexpr bool kStores = std::is_same_v<Transfer, MatrixStore>;
  if (!staging.contains(array)) staging[array] = make_warp_tiles(array, launch);
  const int lanes = tiles.unit->threads;
  const Stmt copy = repeat("step", tiles.rows() * tiles.columns() / lanes, [&](const Expr& step) {
    const Expr position = step * lanes + launch.lane;
    const Expr offset = offset_of(transfer.start) + position / line * transfer.stride + position % line;
    const Element memory{transfer.start.buffer, {offset}, true};
    const Element staged{staging[array], {launch.warp, position}};
    return kStores ? assign(memory, load(staged), where) : assign(staged, load(memory), where);
  });
  report.copies.push_back(
      {where, text("{} {} {}", transfer.start.buffer->name, kStores ? "<-" : "->", array->name), "staged",
       text("the tile is not known to be aligned to {} bytes", tile_alignment(*tiles.unit, array->type, line))});
  transfer.start = {staging[array], {launch.warp, 0}};
  transfer.stride = line;
  const Stmt aligned(transfer, where);
  const Stmt meet(Barrier{Barrier::Span::Warp}, where);
  const Stmt lanes_copy = copy.is<For>() ? copy.with(&For::kind, For::Kind::Independent) : copy;
  return kStores ? block({meet, aligned, meet, lanes_copy, meet}) : block({meet, lanes_copy, meet, aligned});
}

}  // namespace

Launch feed_opaque_units(Launch launch, const Context& context) {
  if (std::ranges::none_of(context.target.units, &MatrixUnit::opaque)) return launch;
  launch.body = rewrite_each<Gemm>(launch.body, [](const Gemm&, const Stmt& stmt) {
    return stage_operands_of(
        stmt, [](const Gemm&, const Region& operand) { return operand.buffer->scope != Scope::Shared; }, false);
  });
  launch.body = place_operands(launch.body, context.target, true);
  BufferMap staging;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (stmt.is<MatrixLoad>()) return align_transfer<MatrixLoad>(stmt, launch, site.facts, staging, context.report);
    if (stmt.is<MatrixStore>()) return align_transfer<MatrixStore>(stmt, launch, site.facts, staging, context.report);
    // Every tile of an operand is aligned if the first is, and a step along its rows keeps that.
    const auto is_misaligned = [&](const Gemm& gemm, const Region& operand) {
      const MatrixUnit& unit = *gemm.unit;
      const int line =
          &operand == &gemm.a ? (gemm.transpose_a ? unit.m : unit.k) : (gemm.transpose_b ? unit.k : unit.n);
      return !is_aligned(unit, {operand.buffer, operand.starts}, line, row_pitch(operand.buffer), site.facts);
    };
    return is_opaque(stmt.as<Gemm>()) ? stage_operands_of(stmt, is_misaligned, true) : stmt;
  });
  return launch;
}

}  // namespace tegula
