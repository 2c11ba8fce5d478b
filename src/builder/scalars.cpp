#include "builder/scalars.h"

#include <cfloat>
#include <cmath>
#include <map>
#include <numbers>

#include "ir/print.h"

namespace tegula::builder {
namespace {

/// Larger expressions come only from runaway Python loops, and would exhaust the stack of a recursive pass.
constexpr int64_t kLargestExpression = 8192;

Expr bounded(Expr expr, const SourceLocation& where) {
  if (expr->size <= kLargestExpression) return expr;
  throw Error(where, "this expression has more than {} operations", kLargestExpression)
      .hint("bind its parts to names in a T.prim_func or T.macro, or use a loop");
}

Expr floating(const Expr& value) { return is_float(value->type) ? value : cast(DType::Float32, value); }

Expr on_bools(Op op, const Expr& a, const Expr& b) {
  switch (op) {
    case Op::BitAnd:
    case Op::Min: return both(a, b);
    case Op::BitOr:
    case Op::Max: return either(a, b);
    case Op::BitXor: return binary(Op::NotEqual, a, b);
    case Op::Equal:
    case Op::NotEqual: return binary(op, a, b);
    default: return binary(op, cast(DType::Int32, a), cast(DType::Int32, b));
  }
}

double highest_finite(DType type) {
  switch (type) {
    case DType::Float4E2M1: return 6;
    case DType::Float8E4M3: return 448;
    case DType::Float8E4M3Fnuz: return 240;
    case DType::Float8E5M2Fnuz:
    case DType::Float8E5M2: return 57344;
    case DType::Float8E8M0: return 0x1p127;
    case DType::Float16: return 65504;
    case DType::BFloat16: return 0x1.fep127;
    case DType::Float32: return FLT_MAX;
    default: return DBL_MAX;
  }
}

/// Python's `//` or `%`. They start from the remainder toward zero, which is exact.
Expr divide_down(Op op, const Expr& a, const Expr& divisor) {
  const auto signed_as = [](const Expr& size, const Expr& sign) { return call(Function::CopySign, {size, sign}); };
  const Expr b = cast(a->type, divisor);
  int exponent = 0;
  if (divisor->op == Op::Real && divisor->real >= 1 && divisor->real <= highest_finite(divisor->type) &&
      std::frexp(divisor->real, &exponent) == 0.5) {
    // Every step is exact, once a tiny negative quotient is kept from rounding to zero.
    const Expr whole = select(both(a<real(0, a->type), a> real(-divisor->real, a->type)), real(-1, a->type),
                              call(Function::Floor, {a / b}));
    return op == Op::FloorModulo ? a - whole * b : whole;
  }
  const Expr zero = real(0, a->type);
  const Expr one = real(1, a->type);
  const Expr rest = call(Function::Fmod, {a, b});
  const Expr overshot = rest * signed_as(one, b) < zero;
  if (op == Op::FloorModulo) return signed_as(rest + select(overshot, b, zero), b);
  const Expr whole = call(Function::Round, {(a - rest) / b}) - select(overshot, one, zero);
  return select(call(Function::IsFinite, {a / b}), signed_as(whole, a / b), a / b);
}

Expr on_floats(Op op, const Expr& a, const Expr& b) {
  switch (op) {
    case Op::FloorDivide:
    case Op::FloorModulo: {
      const DType wide = promoted(a->type, DType::Float32);
      return cast(a->type, divide_down(op, cast(wide, a), b));
    }
    case Op::TruncDivide: return call(Function::Trunc, {a / b});
    case Op::TruncModulo: return call(Function::Fmod, {a, b});
    default: return binary(op, a, b);
  }
}

/// What a function makes of an integer operand.
enum class OnIntegers : uint8_t { ToFloat, Keep, Apply, Only };

struct Signature {
  Function function;
  size_t operands = 1;
  OnIntegers on_integers = OnIntegers::ToFloat;
  bool trailing_integer = false;  ///< One more operand follows, an Int32.
};

const std::map<std::string_view, Signature>& signatures() {
  using F = Function;
  static const std::map<std::string_view, Signature> table{
      {"abs", {F::Abs, 1, OnIntegers::Apply}},
      {"exp", {F::Exp}},
      {"exp2", {F::Exp2}},
      {"exp10", {F::Exp10}},
      {"log", {F::Log}},
      {"log2", {F::Log2}},
      {"log10", {F::Log10}},
      {"log1p", {F::Log1p}},
      {"sqrt", {F::Sqrt}},
      {"rsqrt", {F::Rsqrt}},
      {"sin", {F::Sin}},
      {"cos", {F::Cos}},
      {"tan", {F::Tan}},
      {"tanh", {F::Tanh}},
      {"erf", {F::Erf}},
      {"floor", {F::Floor, 1, OnIntegers::Keep}},
      {"ceil", {F::Ceil, 1, OnIntegers::Keep}},
      {"trunc", {F::Trunc, 1, OnIntegers::Keep}},
      {"round", {F::Round, 1, OnIntegers::Keep}},
      {"nearbyint", {F::Round, 1, OnIntegers::Keep}},
      {"pow", {F::Pow, 2}},
      {"fmod", {F::Fmod, 2}},
      {"copysign", {F::CopySign, 2}},
      {"isnan", {F::IsNan}},
      {"isinf", {F::IsInf}},
      {"isfinite", {F::IsFinite}},
      {"asin", {F::Asin}},
      {"acos", {F::Acos}},
      {"atan", {F::Atan}},
      {"atan2", {F::Atan2, 2}},
      {"sinh", {F::Sinh}},
      {"cosh", {F::Cosh}},
      {"asinh", {F::Asinh}},
      {"acosh", {F::Acosh}},
      {"atanh", {F::Atanh}},
      {"hypot", {F::Hypot, 2}},
      {"ldexp", {F::Ldexp, 1, OnIntegers::ToFloat, true}},
      {"popcount", {F::PopCount, 1, OnIntegers::Only}},
      {"clz", {F::CountLeadingZeros, 1, OnIntegers::Only}},
      {"ieee_add", {F::ExactAdd, 2, OnIntegers::ToFloat, true}},
      {"ieee_sub", {F::ExactSubtract, 2, OnIntegers::ToFloat, true}},
      {"ieee_mul", {F::ExactMultiply, 2, OnIntegers::ToFloat, true}},
      {"ieee_fdiv", {F::ExactDivide, 2, OnIntegers::ToFloat, true}},
      {"ieee_fmaf", {F::ExactFma, 3, OnIntegers::ToFloat, true}},
      {"ieee_fsqrt", {F::ExactSqrt, 1, OnIntegers::ToFloat, true}},
  };
  return table;
}

/// A function of one Float32 or Float64 operand that the IR spells with others; null if `name` is not one.
Expr composite(std::string_view name, const Expr& x) {
  const Expr one = real(1, x->type);
  if (name == "sigmoid") return one / (one + call(Function::Exp, {unary(Op::Negate, x)}));
  if (name == "ieee_frsqrt") return call(Function::Rsqrt, {cast(DType::Float64, x)});
  if (!name.starts_with("__")) return {};
  if (x->type == DType::Float64) return call(signatures().at(name.substr(2)).function, {x});
  if (name == "__exp") return call(Function::FastExp2, {x * real(std::numbers::log2e)});
  if (name == "__exp10") return call(Function::FastExp2, {x * real(std::log2(10.0))});
  if (name == "__log2") return call(Function::FastLog2, {x});
  if (name == "__log") return call(Function::FastLog2, {x}) * real(std::numbers::ln2);
  if (name == "__log10") return call(Function::FastLog2, {x}) * real(std::log10(2.0));
  if (name == "__sin") return call(Function::FastSin, {x});
  if (name == "__cos") return call(Function::FastCos, {x});
  if (name == "__tan") return call(Function::FastSin, {x}) / call(Function::FastCos, {x});
  return {};
}

Expr integer_power(const Expr& base, int64_t exponent) {
  if (exponent == 0) return number(1, base->type);
  return exponent == 1 ? base : integer_power(base, exponent - 1) * base;
}

}  // namespace

DType promoted(DType a, DType b) {
  if (a == b || b == DType::Bool) return a;
  if (a == DType::Bool) return b;
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (bits_of(a) != bits_of(b)) return bits_of(a) > bits_of(b) ? a : b;
  if (is_float(a)) return bits_of(a) == 16 ? DType::Float16 : DType::Float32;
  return is_unsigned(a) ? a : b;
}

Expr convert(const Expr& value, DType type) {
  if (value->type == type) return value;
  if (type == DType::Bool) return truth(value);
  if (bits_of(type) < 8) return narrowed_to(type, value);
  // A literal keeps all its digits until it meets a type.
  if (value->op == Op::Real && value->type == DType::Float32 && type == DType::Float64) return real(value->real, type);
  return cast(type, value);
}

Expr truth(const Expr& value) {
  return value->type == DType::Bool ? value : binary(Op::NotEqual, value, number(0, value->type));
}

Expr as_index(const Expr& value, std::string_view role, const SourceLocation& where) {
  if (!is_integer(value->type)) {
    throw Error(where, "{} must be an integer, but `{}` is a {}", role, to_string(value), name_of(value->type));
  }
  if (const auto constant = value.constant()) return *constant;
  const bool is_wide = value->type == DType::UInt32 || bits_of(value->type) == 64;
  return bounded(cast(is_wide ? DType::Int64 : DType::Int32, value), where);
}

Expr apply_unary(Op op, const Expr& value, const SourceLocation& where) {
  if (op == Op::Not || (op == Op::BitNot && value->type == DType::Bool)) return negation(truth(value));
  if (op == Op::BitNot && is_float(value->type)) {
    throw Error(where, "`~` takes an integer or a bool, but `{}` is a {}", to_string(value), name_of(value->type));
  }
  if (value->op == Op::Real) return real(-value->real, value->type);
  return bounded(unary(op, value->type == DType::Bool ? cast(DType::Int32, value) : value), where);
}

Expr apply_binary(Op op, const Expr& left, const Expr& right, const SourceLocation& where) {
  if (op == Op::And || op == Op::Or) return bounded(binary(op, truth(left), truth(right)), where);
  const DType type = promoted(left->type, right->type);
  const bool divides = op >= Op::FloorDivide && op <= Op::TruncModulo;
  const bool shifts = op == Op::ShiftLeft || op == Op::ShiftRight;
  if (is_float(type) && (shifts || op == Op::BitAnd || op == Op::BitOr || op == Op::BitXor)) {
    throw Error(where, "bitwise operators take integers or bools, but `{}` is a {} and `{}` a {}", to_string(left),
                name_of(left->type), to_string(right), name_of(right->type))
        .hint("T.reinterpret gives a float's bits");
  }
  if (!is_float(type) && op == Op::Divide) {
    throw Error(where, "`/` takes floats, but `{}` and `{}` are both integers", to_string(left), to_string(right))
        .hint("use // to round down, or cast one side to a float");
  }
  if (!is_float(type) && divides && right.is(0)) throw Error(where, "`{}` is divided by zero", to_string(left));
  if (const auto distance = right.constant();
      shifts && distance && (*distance < 0 || *distance >= std::max(bits_of(type), 32))) {
    throw Error(where, "`{}` is shifted by {} bits, but has {}", to_string(left), *distance, bits_of(type));
  }
  const Expr a = convert(left, type);
  const Expr b = convert(right, type);
  if (type == DType::Bool) return bounded(on_bools(op, a, b), where);
  return bounded(is_float(type) ? on_floats(op, a, b) : binary(op, a, b), where);
}

Expr choose(const Expr& condition, const Expr& then, const Expr& otherwise, const SourceLocation& where) {
  const DType type = promoted(then->type, otherwise->type);
  if (type == DType::Bool && otherwise.is(0)) return bounded(both(truth(condition), then), where);
  if (type == DType::Bool && then.is(1)) return bounded(either(truth(condition), otherwise), where);
  return bounded(select(truth(condition), convert(then, type), convert(otherwise, type)), where);
}

Expr same_bits(const Expr& value, DType type, const SourceLocation& where) {
  if (bits_of(value->type) != bits_of(type)) {
    throw Error(where, "T.reinterpret keeps the width, but `{}` is a {} of {} bits and {} has {}", to_string(value),
                name_of(value->type), bits_of(value->type), name_of(type), bits_of(type))
        .hint("cast it to an integer of the right width first");
  }
  return reinterpret(type, value);
}

Expr apply_function(std::string_view name, Exprs operands, const SourceLocation& where) {
  const auto found = signatures().find(name);
  if (found == signatures().end()) {
    const Expr x = floating(operands.at(0));
    const Expr result = composite(name, cast(promoted(x->type, DType::Float32), x));
    if (!result) throw Error(where, "there is no function T.{}", name);
    return bounded(cast(x->type, result), where);
  }
  const Signature& signature = found->second;
  if (operands.size() != signature.operands + (signature.trailing_integer ? 1 : 0)) {
    throw Error(where, "T.{} cannot take {} operands", name, operands.size());
  }
  DType type = operands[0]->type;
  for (size_t index = 1; index < signature.operands; ++index) type = promoted(type, operands[index]->type);
  if (signature.on_integers == OnIntegers::Only && !is_integer(type)) {
    throw Error(where, "T.{} takes an integer, but `{}` is a {}", name, to_string(operands[0]), name_of(type));
  }
  if (signature.function == Function::Pow) {
    const auto exponent = operands[1].constant();
    const int64_t most = is_float(type) ? 2 : 63;
    if (exponent && *exponent >= 0 && *exponent <= most) {
      return bounded(integer_power(convert(operands[0], type), *exponent), where);
    }
  }
  if (!is_float(type)) {
    if (signature.on_integers == OnIntegers::Keep) return operands[0];
    if (signature.on_integers == OnIntegers::Apply && !is_signed(type)) return operands[0];
    if (signature.on_integers == OnIntegers::ToFloat) type = DType::Float32;
  }
  for (size_t index = 0; index < signature.operands; ++index) operands[index] = convert(operands[index], type);
  if (signature.trailing_integer) operands.back() = cast(DType::Int32, operands.back());
  return bounded(call(signature.function, std::move(operands)), where);
}

Expr limit_of(DType type, Limit limit, const SourceLocation& where) {
  if (limit == Limit::Infinity) {
    if (!is_float(type) || (bits_of(type) <= 8 && type != DType::Float8E5M2)) {
      throw Error(where, "{} has no infinity", name_of(type)).hint("use T.max_value or T.min_value");
    }
    return real(HUGE_VAL, type);
  }
  const bool highest = limit == Limit::Highest;
  if (type == DType::Bool) return boolean(highest);
  if (type == DType::Float8E8M0 && !highest) return real(0x1p-127, type);
  if (is_float(type)) return real(highest ? highest_finite(type) : -highest_finite(type), carrier(type));
  if (is_unsigned(type)) return integer(highest ? wrap(-1, type) : 0, carrier(type));
  const int64_t most = INT64_MAX >> (64 - bits_of(type));
  return integer(highest ? most : -most - 1, carrier(type));
}

}  // namespace tegula::builder
