#include "analysis/packed.h"

#include <utility>

#include "analysis/spans.h"

namespace tegula {
namespace {

/// Twice the magnitude of each float4 code, a hexadecimal digit each, lowest code last.
constexpr int64_t kDoubledMagnitudes = 0xC8643210;

/// The element's distance from the start of its storage; -1 outside a global tensor.
Expr packed_position(const Element& element) {
  const Buffer& buffer = element.buffer;
  if (buffer->scope != Scope::Global) return row_major(element.indices, constant_shape(buffer));
  Expr position = 0;
  for (size_t axis = 0; axis < buffer->shape.size(); ++axis) {
    const Expr index = cast(DType::Int64, element.indices[axis]);
    position =
        buffer->strides.empty() ? position * buffer->shape[axis] + index : position + index * buffer->strides[axis];
  }
  return select(is_inside(element), position, -1);
}

Expr packed_count(const Buffer& buffer) { return buffer->strides.empty() ? element_count(buffer) : span_of(buffer); }

Expr shifted_right(const Expr& value, const Expr& bits) {
  return binary(Op::ShiftRight, value, cast(value->type, bits));
}

Expr shifted_left(const Expr& value, const Expr& bits) { return binary(Op::ShiftLeft, value, cast(value->type, bits)); }

Expr masked(const Expr& value, int mask) { return binary(Op::BitAnd, value, mask); }

Expr code_in(const Expr& byte, const Expr& shift) { return masked(shifted_right(cast(DType::Int32, byte), shift), 15); }

Expr decode(const Expr& code, DType type) {
  if (type == DType::UInt4) return cast(carrier(type), code);
  if (type == DType::Int4) return narrowed_to(type, code);
  const Expr doubled = masked(shifted_right(integer(kDoubledMagnitudes, DType::UInt32), masked(code, 7) * 4), 15);
  return cast(carrier(type), cast(DType::Float32, doubled) * select(code < 8, real(0.5), real(-0.5)));
}

/// The Int32 code of an Int32, or of a Float32 that float4 holds exactly.
Expr encode(const Expr& value) {
  if (!is_float(value->type)) return masked(value, 15);
  const Expr magnitude = call(Function::Abs, {value});
  const Expr code = select(magnitude <= real(2), magnitude * real(2), minimum(magnitude + real(2), real(7)));
  return cast(DType::Int32, code) + select(reinterpret(DType::Int32, value) < 0, 8, 0);
}

/// The Int32 code of the float4 nearest to a Float32. Adding a power of two whose last bit weighs as much as a step of
/// float4 does the rounding, and leaves the number of steps in the lowest bits.
Expr nearest_code(const Expr& value) {
  constexpr int kFractionBits = 23;
  constexpr int kExponentOfOne = 127;
  const Expr magnitude = minimum(call(Function::Abs, {value}), real(6));
  const Expr exponent = masked(reinterpret(DType::Int32, maximum(magnitude, real(1))), 0xff << kFractionBits);
  const Expr anchor = reinterpret(DType::Float32, exponent + ((kFractionBits - 1) << kFractionBits));
  const Expr steps = masked(reinterpret(DType::Int32, magnitude + anchor), 7);
  const Expr sign = masked(shifted_right(reinterpret(DType::Int32, value), 28), 8);
  return steps + (shifted_right(exponent, kFractionBits - 1) - 2 * kExponentOfOne) + sign;
}

/// The Float32 that `node` rounds to float4, if it does just that; else null.
Expr rounded_to_float4(const Expr& node) {
  if (node->op != Op::Cast || node->type != carrier(DType::Float4E2M1)) return {};
  const Expr& inner = node->operands[0];
  const bool is_shaped = inner->op == Op::Call && inner->function == Function::CopySign;
  return is_shaped && same(node, narrowed_to(DType::Float4E2M1, inner->operands[1])) ? inner->operands[1] : Expr();
}

/// The innermost code from which `value` was decoded, if encoding it gives that again; else null.
Expr decoded_from(const Expr& value) {
  Expr found;
  walk(value, [&](const Expr& part) {
    if (part->op != Op::BitAnd || part->type != DType::Int32 || !part->operands[1].is(15)) return;
    for (const DType type : {DType::Int4, DType::UInt4, DType::Float4E2M1}) {
      if (is_float(type) != is_float(value->type)) continue;
      const Expr read = decode(part, type);
      if (same(value, cast(value->type, read)) || same(value, cast(value->type, narrowed_to(type, read)))) found = part;
    }
  });
  return found;
}

}  // namespace

DType carrier(DType type) {
  if (bits_of(type) >= 8) return type;
  if (is_float(type)) return DType::Float16;
  return is_signed(type) ? DType::Int8 : DType::UInt8;
}

Expr narrowed_to(DType type, const Expr& value) {
  if (!is_float(type)) {
    const Expr bits = masked(cast(DType::Int32, value), 15);
    return cast(carrier(type), is_signed(type) ? (bits ^ 8) - 8 : bits);
  }
  // One of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with its sign. A tie goes to the even code.
  const Expr wide = cast(DType::Float32, value);
  const Expr magnitude = minimum(call(Function::Abs, {wide}), real(6));
  const Expr step = select(magnitude < real(2), real(0.5), select(magnitude < real(4), real(1), real(2)));
  return cast(carrier(type), call(Function::CopySign, {call(Function::Round, {magnitude / step}) * step, wide}));
}

Expr read_packed(const Element& element) {
  const Buffer& buffer = element.buffer;
  Element at{flat_view(buffer, DType::UInt8, (packed_count(buffer) + 1) / 2), {packed_position(element)}};
  // Rows of whole bytes keep their axes, so that the loads can be vectors.
  if (buffer->shape.back().constant().value_or(1) % 2 == 0 || !buffer->strides.empty()) {
    const auto keep_axes = [&](BufferNode& node) {
      node.shape = buffer->shape;
      node.shape.back() = buffer->shape.back() / 2;
      node.strides = buffer->strides;
      for (size_t axis = 0; axis + 1 < node.strides.size(); ++axis) node.strides[axis] = node.strides[axis] / 2;
    };
    at = {changed(at.buffer, keep_axes), element.indices};
  }
  const Expr position = std::exchange(at.indices.back(), at.indices.back() / 2);
  return decode(code_in(load(at), position % 2 * 4), buffer->type);
}

Stmt write_packed(const Element& element, const Expr& value, const Facts& facts, const SourceLocation& where) {
  const Buffer& buffer = element.buffer;
  const Expr count = packed_count(buffer);
  // Devices have atomics on words, and make those on bytes of several.
  const bool in_words = buffer->strides.empty() && facts.divisible(count, 8);
  const DType unit = in_words ? DType::UInt32 : DType::UInt8;
  const int per_unit = 2 * bytes_of(unit);
  const Var position("position", packed_position(element)->type);
  const Var rounded("rounded", is_float(buffer->type) ? DType::Float32 : DType::Int32);
  const Element cell{flat_view(buffer, unit, in_words ? count / 8 : (count + 1) / 2), {position / per_unit}};
  const Expr shift = position % per_unit * 4;
  const Expr others = unary(Op::BitNot, shifted_left(integer(15, DType::UInt32), shift));
  const Expr own = shifted_left(cast(DType::UInt32, encode(rounded)), shift);
  return block({{Let{position, packed_position(element)}, where},
                {Let{rounded, cast(rounded->type, value)}, where},
                {Atomic{Atomic::Kind::BitAnd, cell, cast(unit, others)}, where},
                {Atomic{Atomic::Kind::BitOr, cell, cast(unit, own)}, where}});
}

// The language has no other way to make an atomic AND.
std::optional<PackedWrite> PackedWrite::ending(std::span<const Stmt> statements) {
  if (statements.size() < kStatements) return std::nullopt;
  statements = statements.last(kStatements);
  const auto* position = statements[0].as<Let>();
  const auto* rounded = statements[1].as<Let>();
  const auto* clear = statements[2].as<Atomic>();
  if (!position || !rounded || !clear || clear->kind != Atomic::Kind::BitAnd || clear->previous ||
      !uses(clear->value, position->variable)) {
    return std::nullopt;
  }
  PackedWrite write{root(clear->at.buffer), boolean(true), position->value, *rounded, decoded_from(rounded->value)};
  const Expr exact = rounded->value->op == Op::Cast ? rounded_to_float4(rounded->value->operands[0]) : Expr();
  if (!write.code && exact) write.rounded.value = exact;
  if (!write.code) write.code = exact ? nearest_code(rounded->variable) : encode(rounded->variable);
  if (write.position->op == Op::Select && write.position->operands[2].is(-1)) {
    write.inside = position->value->operands[0];
    write.position = position->value->operands[1];
  }
  return write;
}

Expr PackedWrite::value_of(const Expr& other_code) const {
  const DType type = rounded.variable->type;
  return cast(type,
              decode(masked(cast(DType::Int32, other_code), 15), is_float(type) ? DType::Float4E2M1 : DType::UInt4));
}

Expr float4_by_subnormals(const Expr& node) {
  constexpr DType kType = DType::Float4E2M1;
  if (node->op != Op::Cast || node->type != carrier(kType)) return node;
  Expr code;
  const Expr& inner = node->operands[0];
  if (const Expr value = rounded_to_float4(node)) {
    code = nearest_code(value);
  } else if (inner->op == Op::Multiply && inner->operands[1]->op == Op::Select) {
    const Expr& test = inner->operands[1]->operands[0];
    if (test->op == Op::Less && test->operands[0]->type == DType::Int32 && same(node, decode(test->operands[0], kType)))
      code = test->operands[0];
  }
  if (!code) return node;
  // With its three bits at the bottom of float16's exponent and the top of its fraction, the value is 2^14 too small.
  const Expr bits = binary(Op::BitOr, masked(shifted_left(code, 9), 0x0e00), masked(shifted_left(code, 12), 0x8000));
  return reinterpret(DType::Float16, cast(DType::UInt16, bits)) * real(0x1p14, DType::Float16);
}

Expr joined_codes(const Expr& low, const Expr& high, const Facts& facts) {
  Expr byte;
  walk_loads(low, [&](const Expr& node) { byte = byte ? byte : node; });
  const auto is_part = [&](const Expr& code, int shift) {
    const Expr with_known_shift = rewrite(code, [&](const Expr& node) {
      return node->op == Op::ShiftRight ? shifted_right(node->operands[0], facts.simplify(node->operands[1])) : node;
    });
    return same(facts.simplify(with_known_shift), facts.simplify(code_in(byte, shift)));
  };
  if (byte && byte->type == DType::UInt8 && is_part(low, 0) && is_part(high, 4)) return facts.simplify(byte);
  return cast(DType::UInt8, binary(Op::BitOr, low, shifted_left(high, 4)));
}

}  // namespace tegula
