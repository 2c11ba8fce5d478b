#include "analysis/address.h"

#include <algorithm>

namespace tegula {
namespace {

Expr global_offset(const Element& element, DType type) {
  const Buffer& buffer = element.buffer;
  Expr offset = integer(0, type);
  Expr dense = integer(1, type);
  for (size_t axis = buffer->shape.size(); axis-- > 0;) {
    const Expr stride = buffer->strides.empty() ? dense : cast(type, buffer->strides[axis]);
    offset = cast(type, element.indices[axis]) * stride + offset;
    dense = dense * cast(type, buffer->shape[axis]);
  }
  return offset;
}

Expr narrow_position(const Element& element) {
  Exprs indices;
  for (const Expr& index : element.indices) indices.push_back(cast(DType::Int32, index));
  return row_major(indices, constant_shape(element.buffer));
}

Expr placed_offset(const Element& element, bool swizzled) {
  const Buffer& owner = root(element.buffer);
  const auto [rows, columns] = tile_shape(owner);
  const int bytes = bytes_of(owner->type);
  Expr row = narrow_position(element) / columns;
  Expr column = narrow_position(element) % columns;
  if (element.buffer->shape.back().is(columns)) {
    Element start = element;
    start.indices.back() = 0;
    row = narrow_position(start) / columns;
    column = cast(DType::Int32, element.indices.back());
  }
  const int64_t width = owner->placement.panel_columns(columns, bytes);
  const int64_t pitch = width + owner->placement.padding_bytes / bytes;
  const Expr row_start = (width == columns ? row : column / width * rows + row) * pitch;
  const Expr within = width == columns ? column : column % width;
  if (!swizzled) return row_start + within;
  const int64_t chunk = Placement::kChunkBytes / bytes;
  const Expr line = row / owner->placement.rows_alike() % (width / chunk);
  return row_start + ((within / chunk) ^ line) * chunk + column % chunk;
}

/// The offset through a user's layout, which maps the indices of the buffer that owns the storage.
Expr ordered_offset(const Element& element, const IndexMap& order) {
  const Buffer& owner = root(element.buffer);
  const int64_t view_bytes = bytes_of(element.buffer->type);
  const int64_t owner_bytes = bytes_of(owner->type);
  const Expr byte = narrow_position(element) * view_bytes;
  const Exprs indices = element.buffer->base ? unravel(byte / owner_bytes, constant_shape(owner)) : element.indices;
  Substitution values;
  for (size_t axis = 0; axis < indices.size(); ++axis) values.emplace_back(order.axes[axis], indices[axis]);
  const Expr offset = cast(DType::Int32, substitute(order.offset, values));
  return view_bytes == owner_bytes ? offset : (offset * owner_bytes + byte % owner_bytes) / view_bytes;
}

}  // namespace

TileShape tile_shape(const Buffer& buffer) {
  const Shape shape = constant_shape(buffer);
  return {shape.back() == 0 ? 0 : volume(shape) / shape.back(), shape.back()};
}

Expr offset_of(const Element& element) {
  const Buffer& owner = root(element.buffer);
  if (element.placed) return element.indices[0];
  if (owner->scope == Scope::Global) {
    const bool is_small = owner->small && bits_of(element.buffer->type) >= bits_of(owner->type);
    return global_offset(element, is_small ? DType::Int32 : DType::Int64);
  }
  if (owner->order) return ordered_offset(element, *owner->order);
  return owner->placement == Placement{} ? narrow_position(element)
                                         : placed_offset(element, owner->placement.swizzle_bytes != 0);
}

Expr uncut_offset(const Element& element) {
  const auto is_wide = [](const Expr& index) { return index->type == DType::Int64; };
  const bool is_cut =
      !element.placed && element.buffer->scope == Scope::Global && std::ranges::any_of(element.indices, is_wide);
  return is_cut ? global_offset(element, DType::Int64) : offset_of(element);
}

Expr unswizzled_offset(const Element& element) { return placed_offset(element, false); }

Expr in_bounds(const Element& element, const Facts& facts) {
  Expr inside = boolean(true);
  if (element.placed || element.buffer->scope != Scope::Global) return inside;
  for (size_t axis = 0; axis < element.indices.size(); ++axis) {
    const Expr& given = element.indices[axis];
    const Expr index = is_signed(given->type) && bits_of(given->type) >= 32 ? given : cast(DType::Int64, given);
    inside = both(both(inside, facts.simplify(index >= 0)), facts.simplify(index < element.buffer->shape[axis]));
  }
  return inside;
}

Expr outside_value(const Buffer& buffer) {
  const Expr& given = buffer->outside ? buffer->outside : root(buffer)->outside;
  return given ? cast(buffer->type, given) : number(0, buffer->type);
}

int base_alignment(const Buffer& buffer) {
  const Buffer& owner = root(buffer);
  return owner->scope == Scope::Global ? std::max(owner->alignment, bytes_of(owner->type)) : Placement::kChunkBytes;
}

}  // namespace tegula
