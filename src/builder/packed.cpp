#include "builder/packed.h"

#include <utility>

#include "builder/scalars.h"

namespace tegula::builder {
namespace {

/// Twice the magnitude of each float4 code, a hexadecimal digit each, lowest code last.
constexpr int64_t kDoubledMagnitudes = 0xC8643210;

/// The element's row-major position; -1 outside a global tensor.
Expr position_of(const Element& element) {
  const Buffer& buffer = element.buffer;
  if (buffer->scope != Scope::Global) return row_major(element.indices, constant_shape(buffer));
  Expr position = 0;
  for (size_t axis = 0; axis < buffer->shape.size(); ++axis) {
    position = position * buffer->shape[axis] + cast(DType::Int64, element.indices[axis]);
  }
  return select(is_inside(element), position, -1);
}

Expr shifted_right(const Expr& value, const Expr& bits) {
  return binary(Op::ShiftRight, value, cast(value->type, bits));
}

Expr shifted_left(const Expr& value, const Expr& bits) { return binary(Op::ShiftLeft, value, cast(value->type, bits)); }

Expr masked(const Expr& value, int mask) { return binary(Op::BitAnd, value, mask); }

Expr decode(const Expr& code, DType type) {
  if (type == DType::Int4) return convert(code, type);
  const Expr doubled = masked(shifted_right(integer(kDoubledMagnitudes, DType::UInt32), masked(code, 7) * 4), 15);
  return cast(carrier(type), cast(DType::Float32, doubled) * select(code < 8, real(0.5), real(-0.5)));
}

/// The Int32 code of a Float32 that float4 holds exactly.
Expr encode_float4(const Expr& value) {
  const Expr magnitude = call(Function::Abs, {value});
  const Expr code = select(magnitude <= real(2), magnitude * real(2), minimum(magnitude + real(2), real(7)));
  return cast(DType::Int32, code) + select(reinterpret(DType::Int32, value) < 0, 8, 0);
}

}  // namespace

Expr read_packed(const Element& element) {
  const Buffer& buffer = element.buffer;
  Element at{flat_view(buffer, DType::UInt8, (element_count(buffer) + 1) / 2), {position_of(element)}};
  // Rows of whole bytes keep their axes, so that the loads can be vectors.
  if (const int64_t columns = buffer->shape.back().constant().value_or(1); columns % 2 == 0) {
    at = {changed(at.buffer, [&](BufferNode& node) { (node.shape = buffer->shape).back() = columns / 2; }),
          element.indices};
  }
  const Expr position = std::exchange(at.indices.back(), at.indices.back() / 2);
  return decode(masked(shifted_right(cast(DType::Int32, load(at)), position % 2 * 4), 15), buffer->type);
}

Stmt write_packed(const Element& element, const Expr& value, const Facts& facts, const SourceLocation& where) {
  const Buffer& buffer = element.buffer;
  const Expr count = element_count(buffer);
  if ((buffer->scope != Scope::Global && buffer->scope != Scope::Shared) || !facts.divisible(count, 8)) {
    throw UnsupportedError(where,
                           "`{}` cannot be stored to: packed elements are written in words of 8, in global or "
                           "shared memory",
                           buffer->name)
        .hint("pad it to a multiple of 8 elements, or pack the bytes by hand");
  }
  const Var position("position", position_of(element)->type);
  const Var rounded("rounded", buffer->type == DType::Int4 ? DType::Int32 : DType::Float32);
  const Expr code = buffer->type == DType::Int4 ? masked(rounded, 15) : encode_float4(rounded);
  const Element word{flat_view(buffer, DType::UInt32, count / 8), {position / 8}};
  const Expr shift = position % 8 * 4;
  const Expr others = unary(Op::BitNot, shifted_left(integer(15, DType::UInt32), shift));
  return block({{Let{position, position_of(element)}, where},
                {Let{rounded, cast(rounded->type, convert(value, buffer->type))}, where},
                {Atomic{Atomic::Kind::BitAnd, word, others}, where},
                {Atomic{Atomic::Kind::BitOr, word, shifted_left(cast(DType::UInt32, code), shift)}, where}});
}

}  // namespace tegula::builder
