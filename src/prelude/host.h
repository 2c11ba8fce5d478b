// The host's half of the scalar prelude, which follows scalar.h. The float functions that kernels use most have no
// branch and call no library, so that loops over them vectorise.
#if defined(__x86_64__) || defined(__i386__)
#define TG_ROUNDING_MODES 0, 0xc00, 0x800, 0x400
extern "C" int fesetround(int) noexcept;
#elif defined(__aarch64__)
#define TG_ROUNDING_MODES 0, 0xc00000, 0x400000, 0x800000
extern "C" int fesetround(int) noexcept;
#else
#include <fenv.h>
#define TG_ROUNDING_MODES FE_TONEAREST, FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD
#endif

namespace tg {

TG_FUNCTION float to_float(half x) {
  const u32 magnitude = u32(x) & 0x7fff;
  const u32 bits = int(magnitude) >= 0x7c00 ? 0x7f800000 | magnitude << 13 : decode<10, 15>(magnitude);
  return bit_cast<float>(bits | u32(x) >> 15 << 31);
}
TG_FUNCTION half to_half(float x) {
  const int magnitude = bit_cast<int>(x) & 0x7fffffff;
  const u32 bits = magnitude > 0x7f800000 ? 0x7e00 : encode<10, 15>(min(magnitude, 0x47800000));
  return half(bits | bit_cast<u32>(x) >> 31 << 15);
}
TG_FUNCTION float to_float(bfloat16 x) { return bit_cast<float>(u32(x) << 16); }
TG_FUNCTION bfloat16 to_bfloat16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return bfloat16((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

TG_FUNCTION int popcount(u32 x) { return __builtin_popcount(x); }
TG_FUNCTION int popcount(u64 x) { return __builtin_popcountll(x); }
TG_FUNCTION int clz(u32 x) { return x ? __builtin_clz(x) : 32; }
TG_FUNCTION int clz(u64 x) { return x ? __builtin_clzll(x) : 64; }

#define TG_DOUBLE(name, builtin) \
  TG_FUNCTION double name(double x) { return __builtin_##builtin(x); }
#define TG_UNARY(name, builtin) \
  TG_DOUBLE(name, builtin)      \
  TG_FUNCTION float name(float x) { return __builtin_##builtin##f(x); }
#define TG_BINARY(name)                                                          \
  TG_FUNCTION double name(double x, double y) { return __builtin_##name(x, y); } \
  TG_FUNCTION float name(float x, float y) { return __builtin_##name##f(x, y); }
// clang-format off
TG_UNARY(abs, fabs) TG_UNARY(sqrt, sqrt) TG_UNARY(sin, sin) TG_UNARY(cos, cos) TG_UNARY(tan, tan)
TG_UNARY(floor, floor) TG_UNARY(ceil, ceil) TG_UNARY(trunc, trunc) TG_UNARY(round, rint)
TG_UNARY(asin, asin) TG_UNARY(acos, acos) TG_UNARY(atan, atan) TG_UNARY(sinh, sinh) TG_UNARY(cosh, cosh)
TG_UNARY(asinh, asinh) TG_UNARY(acosh, acosh) TG_UNARY(atanh, atanh)
TG_DOUBLE(exp, exp) TG_DOUBLE(exp2, exp2) TG_DOUBLE(log, log) TG_DOUBLE(log2, log2) TG_DOUBLE(log10, log10)
TG_DOUBLE(log1p, log1p) TG_DOUBLE(tanh, tanh) TG_DOUBLE(erf, erf)
TG_BINARY(pow) TG_BINARY(copysign) TG_BINARY(atan2) TG_BINARY(hypot)
TG_FUNCTION double exp10(double x) { return __builtin_pow(10.0, x); }
// clang-format on
TG_FUNCTION double fmod(double x, double y) { return __builtin_fmod(x, y); }
// In double each step is exact while the quotient is this short, and far quicker than the library.
TG_FUNCTION float fmod(float x, float y) {
  const double quotient = trunc(double(x) / y);
  return abs(quotient) < 0x1p26 && y - y == 0 ? copysign(float(x - quotient * y), x) : __builtin_fmodf(x, y);
}
TG_FUNCTION float ldexp(float x, int n) { return __builtin_ldexpf(x, n); }
TG_FUNCTION double ldexp(double x, int n) { return __builtin_ldexp(x, n); }
TG_FUNCTION float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TG_FUNCTION double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

TG_FUNCTION float min(float a, float b) { return ((b < a) | (a != a)) ? b : a; }
TG_FUNCTION float max(float a, float b) { return ((a < b) | (a != a)) ? b : a; }
TG_FUNCTION double min(double a, double b) { return ((b < a) | (a != a)) ? b : a; }
TG_FUNCTION double max(double a, double b) { return ((a < b) | (a != a)) ? b : a; }

template <class T>
TG_FUNCTION T rsqrt(T x) {
  return 1 / sqrt(x);
}
template <class T>
TG_FUNCTION bool isnan(T x) {
  return x != x;
}
template <class T>
TG_FUNCTION bool isinf(T x) {
  return abs(x) == T(__builtin_inf());
}
template <class T>
TG_FUNCTION bool isfinite(T x) {
  return abs(x) < T(__builtin_inf());
}

// Coefficients run from the constant term up.
TG_FUNCTION float polynomial(float, float last) { return last; }
template <class... Rest>
TG_FUNCTION float polynomial(float x, float first, Rest... rest) {
  return first + x * polynomial(x, rest...);
}

constexpr float kLog2E = 1.44269502f, kLog10E = 0.434294492f, kLn2 = 0.693147182f;
// Each high part has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194442e-4f;
constexpr float kLog2High = 0.30078125f, kLog2Low = 2.48745666e-4f;
// In the sum with this, a small number is rounded to an integer, which is then the low bits.
constexpr float kRounder = 12582912.0f;

// exp(r) - 1, for |r| <= log(2) / 2.
TG_FUNCTION float small_expm1(float r) {
  return r + r * r * polynomial(r, 1 / 2.0f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f, 1 / 5040.0f);
}
TG_FUNCTION float power_of_two(int n) { return bit_cast<float>(u32(n + 127) << 23); }
// base ** x, given log2(base), log(base) and the two parts of the logarithm of 2 to that base.
TG_FUNCTION float exponential(float x, float log2_base, float ln_base, float high, float low) {
  // Masks give many results of zero, and reaching those by underflow is slow on many processors.
  const bool vanishes = x < -151 / log2_base;
  const float bounded = vanishes ? 0 : x > 129 / log2_base ? 129 / log2_base : x;
  const float shifted = bounded * log2_base + kRounder, whole = shifted - kRounder;
  const int n = int(bit_cast<u32>(shifted) - bit_cast<u32>(kRounder));
  const float fraction = 1 + small_expm1((bounded - whole * high - whole * low) * ln_base);
  const float result = fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  return vanishes ? 0 : result;
}
TG_FUNCTION float exp(float x) { return exponential(x, kLog2E, 1, kLn2High, kLn2Low); }
TG_FUNCTION float exp2(float x) { return exponential(x, 1, kLn2, 1, 0); }
TG_FUNCTION float exp10(float x) { return exponential(x, 3.32192802f, 2.30258512f, kLog2High, kLog2Low); }

// The logarithm to some base, given that of e and the two parts of that of 2.
TG_FUNCTION float logarithm(float x, float log_e, float high, float low) {
  const bool subnormal = x < 0x1p-126f;
  const u32 bits = bit_cast<u32>(x * (subnormal ? 0x1p23f : 1));
  // x = 2**n * (1 + f), with 1 + f between sqrt(1 / 2) and sqrt(2); and log(1 + f) = 2 atanh(s).
  const int n = int(bits - 0x3f3504f3) >> 23;
  const float f = bit_cast<float>(bits - (u32(n) << 23)) - 1, s = f / (2 + f), square = s * s;
  const float rest = s * (f - square * polynomial(square, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f));
  const float whole = float(n) - (subnormal ? 23 : 0);
  const float result = whole * high + (f * log_e + (whole * low - rest * log_e));
  const float special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return ((x > 0) & (x < __builtin_inff())) ? result : special;
}
TG_FUNCTION float log(float x) { return logarithm(x, 1, kLn2High, kLn2Low); }
TG_FUNCTION float log2(float x) { return logarithm(x, kLog2E, 1, 0); }
TG_FUNCTION float log10(float x) { return logarithm(x, kLog10E, kLog2High, kLog2Low); }
TG_FUNCTION float log1p(float x) {
  const float sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : log(sum) + (lost == lost ? lost : 0);
}

// The polynomial is a minimax fit.
TG_FUNCTION float tanh(float x) {
  const float size = abs(x), square = x * x;
  const float near = size + size * square *
                                polynomial(square, -0.333333164f, 0.133327201f, -0.0538948029f, 0.0214594379f,
                                           -0.00766922906f, 0.00174414332f);
  const float far = 1 - 2 / (exp(2 * size) + 1);
  return copysign(size < 0.75f ? near : far, x);
}
// Both polynomials are minimax fits: of erf(x) / x - 1 below 1, and of log(1 - erf(x)) from there to 4.
TG_FUNCTION float erf(float x) {
  const float size = abs(x) > 4 ? 4 : abs(x);
  const float near = size + size * polynomial(size * size, 0.128379166f, -0.37612626f, 0.112835854f, -0.026853811f,
                                              0.00518832775f, -0.000801019254f, 7.85385782e-05f);
  const float far = 1 - exp(polynomial(size - 1, -1.84960556f, -2.63896751f, -0.843107104f, -0.0415634811f,
                                       0.0100464532f, -0.00201196736f, 0.000289528427f, -2.16868502e-05f));
  return copysign(size < 1 ? near : far, x);
}

TG_FUNCTION float divide(float a, float b, bool /*is_at_least_one*/ = false) { return a / b; }
TG_FUNCTION float fast_exp2(float x) { return exp2(x); }
TG_FUNCTION float fast_log2(float x) { return log2(x); }
TG_FUNCTION float fast_reciprocal(float x) { return 1 / x; }
TG_FUNCTION float fast_sqrt(float x) { return sqrt(x); }
TG_FUNCTION float fast_rsqrt(float x) { return rsqrt(x); }
TG_FUNCTION float fast_sin(float x) { return sin(x); }
TG_FUNCTION float fast_cos(float x) { return cos(x); }

// Volatile values keep the operation between the two changes of mode, and from being fused with its neighbours.
template <class T, class Operation>
TG_FUNCTION T rounded(int mode, T a, T b, T c, Operation operation) {
  const int modes[] = {TG_ROUNDING_MODES};
  if (mode) fesetround(modes[mode]);
  volatile T x = a, y = b, z = c;
  volatile T result = operation(x, y, z);
  if (mode) fesetround(modes[0]);
  return result;
}
#define TG_EXACT(name, symbol)                                             \
  template <class T>                                                       \
  TG_FUNCTION T exact_##name(T a, T b, int mode) {                         \
    return rounded(mode, a, b, b, [](T x, T y, T) { return x symbol y; }); \
  }
// clang-format off
TG_EXACT(add, +) TG_EXACT(subtract, -) TG_EXACT(multiply, *) TG_EXACT(divide, /)
template <class T>
// clang-format on
TG_FUNCTION T exact_fma(T a, T b, T c, int mode) {
  if (mode == 0) return fused(a, b, c);  // Nothing can fuse with it, and a loop with volatile values stays scalar.
  return rounded(mode, a, b, c, [](T x, T y, T z) { return fused(x, y, z); });
}
template <class T>
TG_FUNCTION T exact_sqrt(T a, int mode) {
  return rounded(mode, a, a, a, [](T x, T, T) { return sqrt(x); });
}

}  // namespace tg
