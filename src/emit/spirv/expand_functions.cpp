// The mathematical functions. Vulkan's own lose most of their digits away from zero, have no defined result at the
// edges of their domains, and do not exist in Float64. These reduce the argument exactly and sum a Taylor series, whose
// length follows the type.
#include <cmath>
#include <numbers>
#include <utility>

#include "emit/spirv/expand.h"

namespace tegula::spirv {
namespace {

using enum DType;
using enum Function;
using std::numbers::pi;

// These hide the operators on two expressions, unless those are named again.
using tegula::operator+;
using tegula::operator-;
using tegula::operator*;
using tegula::operator/;
using tegula::operator<;
using tegula::operator>;
Expr operator+(const Expr& x, double value) { return x + like(x, value); }
Expr operator-(const Expr& x, double value) { return x - like(x, value); }
Expr operator-(double value, const Expr& x) { return like(x, value) - x; }
Expr operator*(const Expr& x, double value) { return x * like(x, value); }
Expr operator/(double value, const Expr& x) { return like(x, value) / x; }
Expr operator<(const Expr& x, double value) { return x < like(x, value); }
Expr operator>(const Expr& x, double value) { return x > like(x, value); }
Expr is(const Expr& x, double value) { return equal(x, like(x, value)); }
Expr abs(const Expr& x) { return apply(Abs, x); }
Expr with_sign(const Expr& size, const Expr& sign) { return call(CopySign, {size, sign}); }

struct Format {
  DType bits;  ///< The signed integer of its width.
  int fraction;
  int bias;
};

Format format_of(const Expr& x) { return x->type == Float64 ? Format{Int64, 52, 1023} : Format{Int32, 23, 127}; }
Expr has_sign(const Expr& x) { return reinterpret(format_of(x).bits, x) < 0; }
Expr nan_if(const Expr& condition, const Expr& x) { return select(condition, like(x, NAN), x); }

/// The sum of `coefficient(n) * x**n`, to `terms` terms in Float32 and twice as many in Float64.
Expr series(const Expr& x, int terms, const std::function<double(int)>& coefficient) {
  int n = (x->type == Float64 ? 2 * terms + 2 : terms) - 1;
  Expr sum = like(x, coefficient(n));
  while (n-- > 0) sum = sum * x + coefficient(n);
  return sum;
}

double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
double alternating(int n) { return n % 2 == 0 ? 1 : -1; }

/// A constant as a part so short that its product with an exponent is exact, and the rest.
std::pair<double, double> in_two_parts(long double value) {
  const double high = std::round(static_cast<double>(value) * 4096) / 4096;
  return {high, static_cast<double>(value - high)};
}

Expr power_of_two(const Expr& like_this, const Expr& n) {
  const Format format = format_of(like_this);
  return reinterpret(like_this->type, shift_left(cast(format.bits, n + format.bias), format.fraction));
}

/// x * 2**n, for n up to twice the exponent's range.
Expr scaled(const Expr& x, const Expr& n) {
  const Expr half = shift_right(n, 1);
  return x * power_of_two(x, half) * power_of_two(x, n - half);
}

/// exp(r) - 1, for |r| <= log(2) / 2.
Expr small_expm1(const Expr& r) {
  return r + r * r * series(r, 6, [](int n) { return 1 / factorial(n + 2); });
}

/// base ** x * 2 ** shift, given log(base).
Expr exponential(const Expr& x, long double log_base, int shift = 0) {
  const long double step = std::numbers::ln2_v<long double> / log_base;
  const double limit = static_cast<double>(step) * (format_of(x).bias + format_of(x).fraction + 4);
  const Expr bounded = maximum(minimum(x, like(x, limit)), like(x, -limit));
  const Expr whole = apply(Round, bounded * static_cast<double>(1 / step));
  const auto [high, low] = in_two_parts(step);
  const Expr rest = (bounded - whole * high - whole * low) * static_cast<double>(log_base);
  return nan_if(apply(IsNan, x), scaled(small_expm1(rest) + 1, cast(Int32, whole) + shift));
}

Expr expm1(const Expr& x) { return select(abs(x) < 0.34, small_expm1(x), exponential(x, 1) - 1); }

Expr logarithm(const Expr& x, long double log_base) {
  const Format format = format_of(x);
  // A subnormal's bits, as an integer, are the number times a power of two.
  const Expr given = reinterpret(format.bits, x);
  const Expr subnormal = given < std::ldexp(1, format.fraction);
  const Expr bits = select(subnormal, reinterpret(format.bits, cast(x->type, given)), given);
  // x = 2**n * (1 + f), with 1 + f between sqrt(1 / 2) and sqrt(2); and log(1 + f) = 2 atanh(s).
  const Expr n = shift_right(bits - reinterpret(format.bits, like(x, std::sqrt(0.5))), format.fraction);
  const Expr f = reinterpret(x->type, bits - shift_left(n, format.fraction)) - 1;
  const Expr s = f / (f + 2);
  const Expr square = s * s;
  const Expr rest = s * (f - square * series(square, 4, [](int term) { return 2.0 / (2 * term + 3); }));
  const Expr whole = cast(x->type, cast(Int32, n) - select(subnormal, format.bias + format.fraction - 1, 0));
  const auto [high, low] = in_two_parts(std::numbers::ln2_v<long double> / log_base);
  const auto scale = static_cast<double>(1 / log_base);
  const Expr result = whole * high + (f * scale + (whole * low - rest * scale));
  const Expr ordinary = nan_if(given < 0, select(apply(IsFinite, x), result, x));
  return select(is(shift_left(given, 1), 0), like(x, -INFINITY), ordinary);
}

Expr log1p(const Expr& x) {
  const Expr sum = x + 1;
  const Expr lost = (x - (sum - 1)) / sum;
  return select(is(sum, 1), x, logarithm(sum, 1) + select(apply(IsNan, lost), like(x, 0), lost));
}

/// Float32: the sine and the cosine. The argument's significand times the bits of 2 / pi that matter at its exponent
/// gives the quarter turns, in fixed point.
std::pair<Expr, Expr> sine_and_cosine(const Expr& x) {
  static const std::vector<int32_t> kTwoOverPi = [] {
    const std::vector<uint32_t> words{0,          0xa2f9836e, 0x4e441529, 0xfc2757d1,
                                      0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab};
    return std::vector<int32_t>(words.begin(), words.end());
  }();
  const Expr bits = masked(reinterpret(Int32, x), INT32_MAX);
  const Expr position = maximum(shift_right(bits, 23) - 120, 0);
  const auto window = [&](int index) {
    const auto word = [&](int at) { return cast(UInt64, to_bits(lookup(kTwoOverPi, shift_right(position, 5) + at))); };
    const Expr pair = joined(shift_left(word(index), 32), word(index + 1));
    return shift_right(shift_left(pair, masked(position, 31)), 32);
  };
  const Expr significand = cast(UInt64, masked(bits, 0x7fffff) + 0x800000);
  const Expr turns =
      shift_left(significand * window(0), 32) + significand * window(1) + shift_right(significand * window(2), 32);
  const Expr quarters = shift_right(turns + 0x1p61, 62);
  const Expr fraction = reinterpret(Int64, turns - shift_left(quarters, 62));
  // Times pi / 4 in fixed point too, so that only the conversion rounds.
  const Expr quarter_pi = integer(0xc90fdaa2, Int64);
  const Expr angle = shift_right(fraction, 32) * quarter_pi +
                     shift_right(shift_right(masked(fraction, UINT32_MAX), 1) * quarter_pi, 31);

  const Expr small = abs(x) < pi / 4;
  const Expr r = select(small, abs(x), cast(Float32, angle) * 0x1p-61);
  const Expr quadrant = select(small, 0, cast(Int32, quarters));
  const Expr square = r * r;
  const Expr sine = r + r * square * series(square, 4, [](int n) { return -alternating(n) / factorial(2 * n + 3); });
  const Expr cosine = series(square, 6, [](int n) { return alternating(n) / factorial(2 * n); });
  const auto turned = [&](const Expr& by, const Expr& flips) {
    const Expr size = select(is(masked(by, 1), 0), sine, cosine);
    return nan_if(negation(apply(IsFinite, x)), select(equal(is(masked(by, 2), 0), flips), negated(size), size));
  };
  return {turned(quadrant, has_sign(x)), turned(quadrant + 1, boolean(false))};
}

Expr arctangent(const Expr& y, const Expr& x) {
  const Expr low = minimum(abs(x), abs(y));
  const Expr high = maximum(abs(x), abs(y));
  const Expr ratio = select(is(high, 0), high, select(equal(low, high), like(x, 1), low / high));
  const Expr steep = ratio > std::numbers::sqrt2 - 1;
  const Expr t = select(steep, (ratio - 1) / (ratio + 1), ratio);
  const Expr near = t + t * t * t * series(t * t, 9, [](int n) { return -alternating(n) / (2 * n + 3); });
  const Expr octant = select(steep, near + pi / 4, near);
  const Expr quadrant = select(abs(x) < abs(y), pi / 2 - octant, octant);
  return nan_if(either(apply(IsNan, x), apply(IsNan, y)), with_sign(select(has_sign(x), pi - quadrant, quadrant), y));
}

Expr hypotenuse(const Expr& x, const Expr& y) {
  const Expr high = maximum(abs(x), abs(y));
  const Expr big = high > 0x1p40;
  const Expr tiny = high < 0x1p-40;
  const double step = std::ldexp(1, format_of(x).bias * 2 / 3);
  const Expr scale = select(both(big, high > std::sqrt(step)), like(x, 1 / step),
                            select(both(tiny, high < 1 / std::sqrt(step)), like(x, step), like(x, 1)));
  const Expr a = x * scale;
  const Expr b = y * scale;
  return select(apply(IsInf, high), high, apply(Sqrt, a * a + b * b) / scale);
}

/// Float32. Below 1 it is the Taylor series; above, 1 - erf(x) comes from the trapezoidal rule on
/// (2 x / pi) exp(-x**2) times the integral of exp(-t**2) / (t**2 + x**2), less the term of its pole.
Expr error_function(const Expr& x) {
  constexpr double kStep = 0.75;
  const Expr size = minimum(abs(x), like(x, 4));
  const Expr square = size * size;
  const Expr near =
      size + size * series(square, 11, [](int n) {
               return 2 * std::numbers::inv_sqrtpi * alternating(n) / (factorial(n) * (2 * n + 1)) - (n == 0 ? 1 : 0);
             });
  Expr sum = 0.5 / square;
  for (int n = 1; n <= 5; ++n) sum = sum + std::exp(-n * n * kStep * kStep) / (square + n * n * kStep * kStep);
  const Expr pole = 2 / (apply(Exp, size * (2 * pi / kStep)) - 1);
  const Expr far = 1 - (size * (2 * kStep / pi) * apply(Exp, negated(square)) * sum - pole);
  return nan_if(apply(IsNan, x), with_sign(select(size < 1, near, far), x));
}

Expr hyperbolic_tangent(const Expr& x) {
  // Lambert's continued fraction, x / (1 + x**2 / (3 + x**2 / (5 + ...))), as one quotient of polynomials.
  const Expr square = x * x;
  int level = x->type == Float64 ? 21 : 11;
  Expr top = like(x, level);
  Expr bottom = like(x, 1);
  for (level -= 2; level >= 3; level -= 2) bottom = std::exchange(top, top * level + square * bottom);
  const Expr near = x - x * (square * bottom / (top + square * bottom));
  return with_sign(select(abs(x) < 0.75, near, 1 - 2 / (apply(Exp, abs(x) * 2) + 1)), x);
}

/// Float32, by way of Float64, which has the digits that the exponent multiplies away.
Expr power(const Expr& x, const Expr& y) {
  const Expr size = cast(Float32, apply(Exp2, cast(Float64, y) * apply(Log2, cast(Float64, abs(x)))));
  const Expr is_whole = equal(apply(Floor, y), y);
  const Expr is_odd = both(is_whole, binary(Op::NotEqual, apply(Floor, y * 0.5) * 2, y));
  const Expr is_one = either(either(is(y, 0), is(x, 1)), both(is(x, -1), apply(IsInf, y)));
  const Expr is_complex = both(both(x < 0, apply(IsFinite, x)), negation(is_whole));
  return select(is_one, like(x, 1), nan_if(is_complex, select(both(has_sign(x), is_odd), negated(size), size)));
}

/// By long division of the significands, as many bits at a time as fit in 64.
Expr remainder(const Expr& x, const Expr& y) {
  const Format format = format_of(x);
  const auto split = [&](const Expr& value) {
    const Expr bits = cast(Int64, reinterpret(format.bits, abs(value)));
    const Expr exponent = maximum(shift_right(bits, format.fraction), 1);
    return std::pair(cast(UInt64, bits - shift_left(exponent - Expr(1), format.fraction)), exponent);
  };
  auto [rest, high] = split(x);
  const auto [divisor, low] = split(y);
  const int digits = 63 - format.fraction;
  for (int done = 0; done < 2 * format.bias; done += digits) {
    rest = shift_left(rest, minimum(maximum(high - low - Expr(done), 0), digits)) % divisor;
  }
  const Expr scale = reinterpret(x->type, cast(format.bits, shift_left(low, format.fraction)));
  const Expr size = call(ExactMultiply, {cast(x->type, rest) * std::ldexp(1, -format.fraction), scale, 0});
  return nan_if(negation(both(apply(IsFinite, x), abs(y) > 0)), select(abs(x) < abs(y), x, with_sign(size, x)));
}

/// Float32. The product is exact in Float64, and the sum is rounded to odd there, so the last rounding decides alone.
Expr fused(const Expr& a, const Expr& b, const Expr& c) {
  const auto add = [](const Expr& x, const Expr& y) { return call(ExactAdd, {x, y, 0}); };
  const Expr product = call(ExactMultiply, {cast(Float64, a), cast(Float64, b), 0});
  const Expr addend = cast(Float64, c);
  const Expr sum = add(product, addend);
  const Expr share = sum - product;
  const Expr lost = add(product - (sum - share), addend - share);
  const Expr overshot = cast(Int64, binary(Op::NotEqual, has_sign(lost), has_sign(sum)));
  const Expr odd = reinterpret(Float64, joined(reinterpret(Int64, sum) - overshot, integer(1, Int64)));
  return cast(Float32, select(abs(lost) > 0, odd, sum));
}

Expr expand_on_integer(const Expr& expr) {
  const Expr& x = expr->operands[0];
  if (expr->function == Abs) return is_signed(x->type) ? select(x < 0, negated(x), x) : x;
  if (x->type == UInt32) return {};
  const int width = bits_of(x->type);
  const Expr low = apply(expr->function, cast(UInt32, to_bits(x)));
  if (width <= 32) return cast(expr->type, expr->function == PopCount ? low : low - (32 - width));
  const Expr high = apply(expr->function, cast(UInt32, shift_right(x, 32)));
  return cast(expr->type, expr->function == PopCount ? high + low : select(high < 32, high, low + 32));
}

/// The functions that exist only in Float32; null for the others.
Expr expand_on_single(const Expr& expr) {
  const Exprs& operands = expr->operands;
  const Expr& x = operands[0];
  switch (expr->function) {
    case Sin: return sine_and_cosine(x).first;
    case Cos: return sine_and_cosine(x).second;
    case Tan: {
      const auto [sine, cosine] = sine_and_cosine(x);
      return sine / cosine;
    }
    case Erf: return error_function(x);
    case Pow: return power(x, operands[1]);
    case ExactDivide: return cast(Float32, cast(Float64, x) / cast(Float64, operands[1]));
    case ExactSqrt: return cast(Float32, apply(Sqrt, cast(Float64, x)));
    case ExactFma: return fused(x, operands[1], operands[2]);
    default: return {};
  }
}

}  // namespace

Expr expand_function(const Expr& expr, const SourceLocation& where) {
  const Exprs& operands = expr->operands;
  const Expr& x = operands[0];
  if (!is_float(x->type)) return expand_on_integer(expr);
  if (expr->function >= ExactAdd && expr->function <= ExactSqrt && !operands.back().is(0)) {
    throw UnsupportedError(where, "Vulkan rounds only to nearest").hint("leave out rounding_mode, or use cuda or cpu");
  }
  if (expr->function == Fmod) return remainder(x, operands[1]);
  constexpr long double kLn2 = std::numbers::ln2_v<long double>;
  constexpr long double kLn10 = std::numbers::ln10_v<long double>;
  const Expr size = abs(x);
  const auto huge = [&](const Expr& ordinary) {
    return select(size > 0x1p30, logarithm(size, 1) + std::numbers::ln2, ordinary);
  };
  switch (expr->function) {
    case Exp: return exponential(x, 1);
    case Exp2: return exponential(x, kLn2);
    case Exp10: return exponential(x, kLn10);
    case Log: return logarithm(x, 1);
    case Log2: return logarithm(x, kLn2);
    case Log10: return logarithm(x, kLn10);
    case Log1p: return log1p(x);
    case Rsqrt: return 1 / apply(Sqrt, x);
    case Tanh: return hyperbolic_tangent(x);
    case IsFinite: return size < INFINITY;
    case CopySign: {
      const Expr bits = to_bits(x);
      const int64_t sign = INT64_MIN >> (64 - bits_of(x->type));
      return reinterpret(x->type, joined(masked(bits, ~sign), masked(to_bits(operands[1]), sign)));
    }
    case Asin: return arctangent(x, apply(Sqrt, (1 - x) * (x + 1)));
    case Acos: return arctangent(apply(Sqrt, (1 - x) * (x + 1)), x);
    case Atan: return arctangent(x, like(x, 1));
    case Atan2: return arctangent(x, operands[1]);
    case Sinh: {
      const Expr t = expm1(size);
      return with_sign(select(size > 20, exponential(size, 1, -1), (t + t / (t + 1)) * 0.5), x);
    }
    case Cosh: return exponential(size, 1, -1) + exponential(negated(size), 1, -1);
    case Asinh: return with_sign(huge(log1p(size + x * x / (apply(Sqrt, x * x + 1) + 1))), x);
    case Acosh: return nan_if(x < 1, huge(log1p(x - 1 + apply(Sqrt, (x - 1) * (x + 1)))));
    case Atanh: return with_sign(log1p(size * 2 / (1 - size)) * 0.5, x);
    case Hypot: return hypotenuse(x, operands[1]);
    case Ldexp: {
      const int limit = 3 * (format_of(x).bias - 1);
      const Expr n = maximum(minimum(operands[1], limit), -limit);
      const Expr third = binary(Op::TruncDivide, n, 3);
      return scaled(x * power_of_two(x, third), n - third);
    }
    default: break;
  }
  Expr single = expand_on_single(x->type == Float32 ? expr : call(expr->function, Exprs(operands.size(), real(1))));
  if (single && x->type != Float32) {
    throw UnsupportedError(where, "Vulkan has no {} in {}", name_of(expr->function), name_of(x->type))
        .hint("compute it in float32, or use cuda or cpu");
  }
  return single;
}

Expr refine(const Expr& expr) {
  if (expr->type != Float32) return {};
  const Expr& x = expr->operands[0];
  const auto unless_special = [](const Expr& guess, const Expr& better) {
    return select(abs(better) > 0, better, guess);
  };
  if (expr->op == Op::Divide) {
    // The reciprocal of a huge divisor would be subnormal.
    const Expr scale = select(abs(expr->operands[1]) > 0x1p120, real(0x1p-16), real(1));
    const Expr a = call(ExactMultiply, {x, scale, 0});
    const Expr b = expr->operands[1] * scale;
    const Expr rough = apply(FastReciprocal, b);
    const Expr inverse = unless_special(rough, (negated(b) * rough + 1) * rough + rough);
    const Expr guess = call(ExactMultiply, {a, inverse, 0});
    return select(apply(IsInf, guess), guess, unless_special(guess, (negated(guess) * b + a) * inverse + guess));
  }
  if (expr->op != Op::Call || expr->function != Sqrt) return {};
  const Expr guess = apply(FastSqrt, x);
  return unless_special(guess, (negated(guess) * guess + x) * (apply(FastRsqrt, x) * 0.5) + guess);
}

}  // namespace tegula::spirv
