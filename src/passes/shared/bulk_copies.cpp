#include "passes/shared/bulk_copies.h"

#include <algorithm>

#include "analysis/address.h"
#include "ir/loops.h"

namespace tegula {
namespace {

template <class Transfer>
const Region& side_in(const Transfer& copy, Scope scope) {
  return copy.from.buffer->scope == scope ? copy.from : copy.to;
}

/// The extents of one box: a panel of the shared tile, cut along its outermost axis if that is too long.
Shape box_of(const Region& global, const Region& shared, const Target& target) {
  const Buffer& tile = root(shared.buffer);
  Shape box = global.extents;
  box.back() = std::min(box.back(), tile->placement.panel_columns(tile_shape(tile).columns, bytes_of(tile->type)));
  for (int64_t& side : box) {
    if (side == 1) continue;
    const int64_t whole = side;
    side = std::min(side, target.bulk.box_side);
    while (whole % side != 0) --side;
    break;
  }
  return box;
}

std::string shared_obstacle(const Region& global, const Region& shared, const Facts& facts, const Target& target) {
  const Buffer& tile = root(shared.buffer);
  const int bytes = bytes_of(tile->type);
  const int64_t columns = tile_shape(tile).columns;
  if (tile->order || shared.buffer->type != tile->type || !shared.buffer->shape.back().is(columns)) {
    return text("`{}` has a layout of its own", tile->name);
  }
  if (global.extents.back() != shared.extents.back()) return "the last axes do not pair up";
  // The box must be one run of shared memory: whole in every axis inside its outermost one.
  const Shape box = box_of(global, shared, target);
  const int64_t panel = tile->placement.panel_columns(columns, bytes);
  bool inside = false;
  for (size_t axis = 0; axis + 1 < shared.extents.size(); ++axis) {
    if (inside && !shared.buffer->shape[axis].is(shared.extents[axis]))
      return text("it fills part of `{}`", tile->name);
    inside = inside || shared.extents[axis] > 1;
  }
  const bool whole_panels = shared.extents.back() % panel == 0 && facts.divisible(shared.starts.back(), panel);
  if ((inside || tile->placement.swizzle_bytes) && !whole_panels) return text("it fills part of `{}`", tile->name);

  const int64_t alignment = std::max(target.bulk.shared_alignment, tile->placement.alignment());
  const bool starts_aligned = facts.divisible(unswizzled_offset({shared.buffer, shared.starts}) * bytes, alignment);
  if (!starts_aligned || volume(box) * bytes % alignment != 0 || box.back() * bytes % target.bulk.alignment != 0) {
    return text("the tile `{}` is not made of blocks of {} bytes", tile->name, alignment);
  }
  for (const int64_t side : box) {
    if (side > target.bulk.box_side) return text("a side of the tile is longer than {}", target.bulk.box_side);
  }
  return "";
}

}  // namespace

std::string bulk_obstacle(const Region& global, bool stores, const Facts& facts, const Context& context) {
  const Target::BulkLimits& limits = context.target.bulk;
  const Buffer& tensor = global.buffer;
  const int bytes = bytes_of(tensor->type);
  if (!context.target.has(CopyInstruction::Bulk)) return "the target has none";
  if (!context.program.options.allow_bulk_copies) return "pass_configs turns it off";
  if (std::ssize(tensor->shape) > limits.rank) return text("`{}` has more than {} axes", tensor->name, limits.rank);
  if (root(tensor)->at_address || base_alignment(tensor) < limits.alignment) {
    return text("the address of `{}` may not be a multiple of {}", tensor->name, limits.alignment);
  }
  if (tensor->outside || root(tensor)->outside) return text("`{}` has a safe value", tensor->name);

  const Exprs strides = strides_of(tensor);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const bool last = axis + 1 == strides.size();
    const Interval start = facts.bounds(global.starts[axis]);
    const Interval extent = facts.bounds(tensor->shape[axis]);
    if (last ? !facts.prove(equal(strides[axis], 1))
             : !facts.divisible(strides[axis] * bytes, limits.alignment) || facts.bounds(strides[axis]).least < 0) {
      return text("the strides of `{}` are not multiples of {} bytes", tensor->name, limits.alignment);
    }
    if (extent.least < 1 || extent.most > INT32_MAX) return text("`{}` may be empty or too long", tensor->name);
    const bool narrow =
        bits_of(global.starts[axis]->type) <= 32 || (start.least >= INT32_MIN && start.most <= INT32_MAX);
    if (!narrow || (stores && start.least < 0)) return "its offset may be out of range";
  }
  // A store stops at the end of a row only in steps of the alignment.
  if (!facts.divisible(global.starts.back() * bytes, limits.alignment) ||
      (stores && !facts.divisible(tensor->shape.back() * bytes, limits.alignment))) {
    return text("its rows are not aligned to {} bytes", limits.alignment);
  }
  return "";
}

std::string bulk_obstacle(const Copy& copy, const Facts& facts, const Context& context) {
  const Region& global = side_in(copy, Scope::Global);
  const Region& shared = side_in(copy, Scope::Shared);
  if (global.buffer->scope != Scope::Global || shared.buffer->scope != Scope::Shared) {
    return "it is not between global and shared memory";
  }
  if (global.buffer->type != shared.buffer->type) return "it converts its elements";
  if (copy.layout || !copy.allow_bulk) return "the copy's arguments rule it out";
  const std::string obstacle = bulk_obstacle(global, &global == &copy.to, facts, context);
  return obstacle.empty() ? shared_obstacle(global, shared, facts, context.target) : obstacle;
}

/// Every `parts`th box, from `part` on.
static Stmt moves_of_boxes(const BulkCopy& copy, const Shape& box, const Expr& part, int parts,
                           const SourceLocation& where) {
  const Region& global = side_in(copy, Scope::Global);
  const Region& shared = side_in(copy, Scope::Shared);
  Shape counts;
  Shape steps;
  for (size_t axis = 0; axis < box.size(); ++axis) {
    if (global.extents[axis] == 1) continue;
    counts.push_back(global.extents[axis] / box[axis]);
    steps.push_back(box[axis]);
  }
  const auto move = [&](const Expr& number) -> Stmt {
    Exprs at = unravel(number * parts + part, counts);
    for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = at[axis] * steps[axis];
    Exprs corner;
    for (const Expr& index : global.at(at).indices) corner.push_back(cast(DType::Int32, index));
    const Element start{shared.buffer, {unswizzled_offset(shared.at(at))}, true};
    BulkMove instruction{global.buffer, corner, box, start, copy.barrier, copy.eviction, copy.receivers};
    instruction.paired = copy.paired;
    return {std::move(instruction), where};
  };
  return repeat("box", volume(counts) / parts, move, For::kUnrollFully);
}

Stmt bulk_moves(const BulkCopy& copy, const Target& target, const SourceLocation& where) {
  return moves_of_boxes(copy, box_of(side_in(copy, Scope::Global), side_in(copy, Scope::Shared), target), 0, 1, where);
}

Stmt half_of_moves(const BulkCopy& load, const Expr& which, const Target& target, const SourceLocation& where) {
  Shape box = box_of(load.from, load.to, target);
  if (volume(load.from.extents) / volume(box) % 2 != 0) {
    const auto outermost = std::ranges::find_if(box, [](int64_t side) { return side > 1; });
    const int64_t alignment = std::max(target.bulk.shared_alignment, root(load.to.buffer)->placement.alignment());
    const int64_t bytes = volume(box) * bytes_of(load.to.buffer->type);
    if (outermost >= box.end() - 1 || *outermost % 2 != 0 || bytes % (2 * alignment) != 0) return {};
    *outermost /= 2;
  }
  return moves_of_boxes(load, box, which, 2, where);
}

}  // namespace tegula
