// Narrow floats, 4-bit integers, Bool arithmetic and rounded-down division, by way of wider or plainer operations.
#include <bit>
#include <cmath>

#include "emit/spirv/expand.h"
#include "support/integers.h"
#include "support/small_float.h"

namespace tegula::spirv {
namespace {

using enum DType;

constexpr int kFraction = 23;
constexpr int kBias = 127;
constexpr int kInfinity = 0x7f800000;
constexpr int kNan = 0x7fc00000;

bool is_coded(DType type) { return small_float(type) && type != Float16; }

/// Both work on Int32 codes, and no step handles a subnormal Float32, which devices may flush.
Expr decode(const Expr& value, const SmallFloat& format) {
  const DType type = value->type;
  const Expr code = cast(Int32, to_bits(value));
  if (type == BFloat16) return reinterpret(Float32, shift_left(code, 16));
  if (type == Float8E8M0) {
    const Expr ordinary = select(equal(code, 0), 1 << (kFraction - 1), shift_left(code, kFraction));
    return reinterpret(Float32, select(equal(code, static_cast<int>(format.nan)), kNan, ordinary));
  }
  const int sign = bits_of(type) - 1;
  const Expr size = masked(code, (1 << sign) - 1);
  const Expr normal = shift_left(size, kFraction - format.fraction_bits) + ((kBias - format.bias) << kFraction);
  const Expr subnormal = cast(Float32, size) * real(std::ldexp(1, 1 - format.bias - format.fraction_bits));
  const Expr finite = select(size < 1 << format.fraction_bits, reinterpret(Int32, subnormal), normal);
  const Expr special = select(equal(size, static_cast<int>(format.infinity)), kInfinity, kNan);
  const Expr bits = is_fnuz(type) ? select(equal(code, static_cast<int>(format.nan)), kNan, finite)
                                  : select(size > static_cast<int>(format.largest), special, finite);
  return reinterpret(Float32, joined(bits, shift_left(shift_right(code, sign), 31)));
}

Expr encode(const Expr& single, DType type, const SmallFloat& format) {
  const Expr bits = reinterpret(Int32, single);
  const Expr size = masked(bits, INT32_MAX);
  const int cut = kFraction - format.fraction_bits;
  Expr code;
  if (type == Float8E8M0) {
    code = select(size < 0x600000, 0, shift_right(size + (1 << (cut - 1)), cut));
  } else {
    const Expr half = masked(shift_right(size, cut), 1) + ((1 << (cut - 1)) - 1);
    code = shift_right(size - ((kBias - format.bias) << kFraction) + half, cut);
  }
  if (format.bias != kBias) {
    const Expr units = reinterpret(Float32, size) * real(std::ldexp(1, format.bias + format.fraction_bits - 1));
    const Expr subnormal = cast(Int32, apply(Function::Round, units));
    code = select(size < (kBias + 1 - format.bias) << kFraction, subnormal, code);
  }
  code = select(size > kInfinity, static_cast<int>(format.nan), minimum(code, static_cast<int>(format.largest)));
  if (type == Float8E8M0) return from_bits(type, code);
  const Expr sign = shift_left(masked(shift_right(bits, 31), 1), bits_of(type) - 1);
  return from_bits(type, joined(code, is_fnuz(type) ? select(equal(code, 0), 0, sign) : sign));
}

/// A Float32 whose last bit is odd if it is inexact, so that rounding it to a narrower type equals rounding once.
Expr to_odd(const Expr& value) {
  if (value->type == Float64) {
    const Expr nearest = cast(Float32, value);
    const Expr back = cast(Float64, nearest);
    const Expr overshot = apply(Function::Abs, value) < apply(Function::Abs, back);
    const Expr inexact = binary(Op::NotEqual, back, value);
    return reinterpret(Float32, joined(reinterpret(Int32, nearest) - cast(Int32, overshot), cast(Int32, inexact)));
  }
  if (is_float(value->type) || bits_of(value->type) < 32) return cast(Float32, value);
  const Expr size = to_bits(apply(Function::Abs, value));
  const Expr spare = Expr(bits_of(value->type) - kFraction - 1) - cast(Int32, apply(Function::CountLeadingZeros, size));
  const Expr dropped = maximum(spare, 0);
  const Expr kept = shift_right(size, dropped);
  const Expr inexact = binary(Op::NotEqual, shift_left(kept, dropped), size);
  const Expr single = cast(Float32, shift_left(joined(kept, cast(size->type, inexact)), dropped));
  return select(value < like(value, 0), negated(single), single);
}

Expr expand_cast(DType to, const Expr& value) {
  const DType from = value->type;
  if (from == Bool) return select(value, number(1, to), number(0, to));
  if (const auto format = small_float(from); format && from != Float16) return cast(to, decode(value, *format));
  if (to == Bool) return binary(Op::NotEqual, value, like(value, 0));
  if (const auto format = small_float(to); format && to != Float16) return encode(to_odd(value), to, *format);
  if (to == Float16 && from != Float32) return cast(to, from == Float64 ? to_odd(value) : cast(Float32, value));
  if (from == Float16 && to != Float32) return cast(to, cast(Float32, value));
  if (is_float(from) && bits_of(to) < 32 && !is_float(to)) return cast(to, cast(Int32, value));
  return {};
}

/// The same operation on operands of another type, and its result in the type that it had.
Expr by_way_of(DType type, const Expr& expr) {
  Exprs operands = expr->operands;
  for (Expr& operand : operands) {
    if (operand->type == expr->operands[0]->type) operand = cast(type, operand);
  }
  return cast(expr->type, expr->op == Op::Call   ? call(expr->function, operands)
                          : operands.size() == 1 ? unary(expr->op, operands[0])
                                                 : binary(expr->op, operands[0], operands[1]));
}

/// Vulkan leaves the remainder of a negative number undefined, so only quotients toward zero are instructions.
Expr expand_division(const Expr& expr) {
  const Expr& a = expr->operands[0];
  const Expr& b = expr->operands[1];
  const bool quotient = expr->op == Op::FloorDivide || expr->op == Op::TruncDivide;
  const bool floors = is_signed(a->type) && (expr->op == Op::FloorDivide || expr->op == Op::FloorModulo);
  const int64_t divisor = b.constant().value_or(0);
  if (is_power_of_two(divisor) && (floors || !is_signed(a->type))) {
    return quotient ? shift_right(a, std::countr_zero(static_cast<uint64_t>(divisor))) : masked(a, divisor - 1);
  }
  if (expr->op == Op::TruncDivide) return {};
  const Expr zero = like(a, 0);
  Expr toward_zero = binary(Op::TruncDivide, a, b);
  Expr rest = select(equal(b, zero), zero, a - toward_zero * b);
  if (!floors) return quotient ? toward_zero : rest;
  const Expr overshot = both(binary(Op::NotEqual, rest, zero), (rest ^ b) < zero);
  return quotient ? toward_zero - cast(a->type, overshot) : select(overshot, rest + b, rest);
}

}  // namespace

DType unsigned_of(int bits) { return bits <= 8 ? UInt8 : bits == 16 ? UInt16 : bits == 32 ? UInt32 : UInt64; }

Expr to_bits(const Expr& value) { return reinterpret(unsigned_of(bits_of(value->type)), value); }

Expr from_bits(DType type, const Expr& bits) { return reinterpret(type, cast(unsigned_of(bits_of(type)), bits)); }

Expr expand_types(const Expr& expr) {
  const Expr& first = expr->operands[0];
  const DType type = first->type;
  switch (expr->op) {
    case Op::Cast: return expand_cast(expr->type, first);
    case Op::Reinterpret:
      if (expr->type == Bool) return cast(Bool, to_bits(first));
      if (type == Bool) return reinterpret(expr->type, cast(UInt8, first));
      return {};
    case Op::And:
    case Op::Or:
    case Op::Not:
    case Op::Select:
    case Op::Table: return {};
    case Op::BitNot:
      if (type == Bool) return negation(first);
      break;
    default: break;
  }
  const bool is_call = expr->op == Op::Call;
  const bool is_shift = expr->op == Op::ShiftLeft || expr->op == Op::ShiftRight;
  if (is_call && (expr->function == Function::PopCount || expr->function == Function::CountLeadingZeros)) return {};
  if (type == Bool || (is_shift && bits_of(type) < 32)) return by_way_of(Int32, expr);
  if (is_coded(type) || (type == Float16 && (is_call || expr->op == Op::Divide))) {
    return by_way_of(is_call && expr->function == Function::ExactFma ? Float64 : Float32, expr);
  }
  return expr->op >= Op::FloorDivide && expr->op <= Op::TruncModulo ? expand_division(expr) : Expr();
}

}  // namespace tegula::spirv
