#include "ir/buffer.h"

#include <algorithm>
#include <atomic>

namespace tegula {

Buffer make_buffer(BufferNode node) {
  static std::atomic<int64_t> count;
  node.id = ++count;
  return std::make_shared<const BufferNode>(std::move(node));
}

Buffer make_buffer(std::string name, DType type, Scope scope, const Shape& shape, const SourceLocation& where) {
  const Exprs extents = shape.empty() ? Exprs{1} : Exprs(shape.begin(), shape.end());
  return make_buffer({.name = std::move(name), .type = type, .scope = scope, .shape = extents, .where = where});
}

Buffer changed(const Buffer& buffer, const std::function<void(BufferNode&)>& change) {
  BufferNode node = *buffer;
  change(node);
  return make_buffer(std::move(node));
}

Shape constant_shape(const Buffer& buffer) {
  Shape shape;
  for (const Expr& extent : buffer->shape) {
    if (extent->op != Op::Integer) internal_error(text("`{}` has no constant shape", buffer->name), buffer->where);
    shape.push_back(extent->integer);
  }
  return shape;
}

Exprs strides_of(const Buffer& buffer) {
  Exprs strides(buffer->shape.size());
  Expr dense = integer(1, DType::Int64);
  for (size_t axis = strides.size(); axis-- > 0;) {
    strides[axis] = buffer->strides.empty() ? dense : cast(DType::Int64, buffer->strides[axis]);
    dense = dense * cast(DType::Int64, buffer->shape[axis]);
  }
  return strides;
}

int64_t storage_bytes(const Buffer& buffer) {
  const int64_t elements = buffer->order ? buffer->order->size : volume(constant_shape(buffer));
  if (const int padding = buffer->placement.padding_bytes) {
    return elements * bytes_of(buffer->type) + elements / buffer->shape.back()->integer * padding;
  }
  return bits_of(buffer->type) < 8 ? ceil_divide(elements, 2) : volume({elements, bytes_of(buffer->type)});
}

Region Region::whole(const Buffer& buffer) { return {buffer, Exprs(buffer->shape.size(), 0), constant_shape(buffer)}; }

bool Region::is_whole() const {
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (!starts[axis].is(0) || !buffer->shape[axis].is(extents[axis])) return false;
  }
  return true;
}

Shape Region::squeezed() const {
  Shape kept = extents;
  std::erase(kept, 1);
  return kept;
}

Element Region::at(const Exprs& coordinates) const {
  Element element{buffer, starts};
  auto coordinate = coordinates.begin();
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] != 1) element.indices[axis] = starts[axis] + *coordinate++;
  }
  return element;
}

Element Region::at(const Expr& row, const Expr& column) const {
  Element element{buffer, starts};
  element.indices.end()[-2] = starts.end()[-2] + row;
  element.indices.back() = starts.back() + column;
  return element;
}

Expr row_major(const Exprs& indices, const Shape& shape) {
  Expr position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) position = position * shape[axis] + indices[axis];
  return position;
}

Exprs unravel(Expr position, const Shape& shape) {
  Exprs indices(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    indices[axis] = axis == 0 ? position : position % shape[axis];
    position = position / shape[axis];
  }
  return indices;
}

Buffer flat_view(const Buffer& buffer, DType type, const Expr& count) {
  return make_buffer({.name = buffer->name,
                      .type = type,
                      .scope = buffer->scope,
                      .shape = {count.constant() ? Expr(*count.constant()) : count},
                      .where = buffer->where,
                      .base = root(buffer)});
}

Expr element_count(const Buffer& buffer) {
  Expr count = integer(1, DType::Int64);
  for (const Expr& extent : buffer->shape) count = count * cast(DType::Int64, extent);
  return count;
}

Expr is_inside(const Element& element) {
  Expr inside = boolean(true);
  for (size_t axis = 0; axis < element.indices.size(); ++axis) {
    inside = both(inside, both(element.indices[axis] >= 0, element.indices[axis] < element.buffer->shape[axis]));
  }
  return inside;
}

}  // namespace tegula
