// The device's half of the scalar prelude, which follows scalar.h.
namespace tg {

TG_FUNCTION float to_float(half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(x)));
  return wide;
}
TG_FUNCTION half to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return half(bits);
}
// Written as a shift, the upper half of a register would take two instructions.
TG_FUNCTION float to_float(bfloat16 x) {
  float wide;
  asm("mov.b32 %0, {0, %1};" : "=f"(wide) : "h"(u16(x)));
  return wide;
}
TG_FUNCTION bfloat16 to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bfloat16(bits);
#else
  const u32 bits = bit_cast<u32>(x);
  return bfloat16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

#ifdef TG_NATIVE_FLOAT8
#define TG_FLOAT8(T)                                                                \
  TG_FUNCTION float to_float(T x) {                                                 \
    u32 pair;                                                                       \
    asm("cvt.rn.f16x2." #T "x2 %0, %1;" : "=r"(pair) : "h"(u16(x)));                \
    return to_float(half(pair));                                                    \
  }                                                                                 \
  TG_FUNCTION T to_##T(float x) {                                                   \
    u16 pair;                                                                       \
    asm("cvt.rn.satfinite." #T "x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x)); \
    return T(pair);                                                                 \
  }
TG_FLOAT8(e4m3)
TG_FLOAT8(e5m2)
#endif

TG_FUNCTION float min(float a, float b) { return ::fminf(a, b); }
TG_FUNCTION float max(float a, float b) { return ::fmaxf(a, b); }
TG_FUNCTION double min(double a, double b) { return ::fmin(a, b); }
TG_FUNCTION double max(double a, double b) { return ::fmax(a, b); }

// for: add subtract multiply lesser greater
#define TG_NARROW(name, T, instruction)                         \
  TG_FUNCTION T name(T a, T b) {                                \
    u16 result;                                                 \
    asm(instruction : "=h"(result) : "h"(u16(a)), "h"(u16(b))); \
    return T(result);                                           \
  }
// With no rounding named, ptxas may fuse a product into a sum, as it does for floats.
TG_NARROW(add, half, "add.f16 %0, %1, %2;")
TG_NARROW(subtract, half, "sub.f16 %0, %1, %2;")
TG_NARROW(multiply, half, "mul.f16 %0, %1, %2;")
#if __CUDA_ARCH__ >= 800
TG_NARROW(lesser, half, "min.f16 %0, %1, %2;")
TG_NARROW(greater, half, "max.f16 %0, %1, %2;")
TG_NARROW(lesser, bfloat16, "min.bf16 %0, %1, %2;")
TG_NARROW(greater, bfloat16, "max.bf16 %0, %1, %2;")
// Before sm_90 bfloat16 has no other arithmetic than fma. The constants are 1, -1 and -0.
TG_NARROW(add, bfloat16, "{.reg .b16 k; mov.b16 k, 0x3f80; fma.rn.bf16 %0, %2, k, %1;}")
TG_NARROW(subtract, bfloat16, "{.reg .b16 k; mov.b16 k, 0xbf80; fma.rn.bf16 %0, %2, k, %1;}")
TG_NARROW(multiply, bfloat16, "{.reg .b16 k; mov.b16 k, 0x8000; fma.rn.bf16 %0, %1, %2, k;}")
#else
// A float has so many more bits that rounding twice does no harm.
#define TG_IN_FLOAT(name, T, function) \
  TG_FUNCTION T name(T a, T b) { return to_##T(function(to_float(a), to_float(b))); }
TG_IN_FLOAT(lesser, half, ::fminf)
TG_IN_FLOAT(greater, half, ::fmaxf)
TG_IN_FLOAT(lesser, bfloat16, ::fminf)
TG_IN_FLOAT(greater, bfloat16, ::fmaxf)
TG_IN_FLOAT(add, bfloat16, __fadd_rn)
TG_IN_FLOAT(subtract, bfloat16, __fsub_rn)
TG_IN_FLOAT(multiply, bfloat16, __fmul_rn)
#endif

// for: pair_add pair_subtract pair_multiply pair_fma pair_min pair_max
// Each operand holds two values of type T. The constants are as above, twice over.
template <class T>
constexpr bool is_half = false;
template <>
constexpr bool is_half<half> = true;
#if __CUDA_ARCH__ >= 800
template <class T>
TG_FUNCTION u32 pair_fma(u32 a, u32 b, u32 c) {
  if constexpr (is_half<T>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}
#define TG_PAIR(name, instruction, of_bfloat16)                         \
  template <class T>                                                    \
  TG_FUNCTION u32 name(u32 a, u32 b) {                                  \
    if constexpr (is_half<T>)                                           \
      asm(instruction ".f16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b)); \
    else                                                                \
      asm(of_bfloat16 : "=r"(a) : "r"(a), "r"(b));                      \
    return a;                                                           \
  }
TG_PAIR(pair_add, "add", "{.reg .b32 k; mov.b32 k, 0x3f803f80; fma.rn.bf16x2 %0, %2, k, %1;}")
TG_PAIR(pair_subtract, "sub", "{.reg .b32 k; mov.b32 k, 0xbf80bf80; fma.rn.bf16x2 %0, %2, k, %1;}")
TG_PAIR(pair_multiply, "mul", "{.reg .b32 k; mov.b32 k, 0x80008000; fma.rn.bf16x2 %0, %1, %2, k;}")
TG_PAIR(pair_min, "min", "min.bf16x2 %0, %1, %2;")
TG_PAIR(pair_max, "max", "max.bf16x2 %0, %1, %2;")
#else
// Of the two floats around an inexact result, the odd one rounds to bfloat16 as the result itself would.
TG_FUNCTION u32 fused_bfloat16(u16 a, u16 b, u16 c) {
  const float x = to_float(bfloat16(a)), y = to_float(bfloat16(b)), z = to_float(bfloat16(c));
  const float below = __fmaf_rd(x, y, z);
  return u32(to_bfloat16(bit_cast<u32>(below) & 1 ? below : __fmaf_ru(x, y, z)));
}
template <class T>
TG_FUNCTION u32 pair_fma(u32 a, u32 b, u32 c) {
  if constexpr (!is_half<T>) return fused_bfloat16(a, b, c) | fused_bfloat16(a >> 16, b >> 16, c >> 16) << 16;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
}
#define TG_PAIR(name, scalar)                                                                       \
  template <class T>                                                                                \
  TG_FUNCTION u32 name(u32 a, u32 b) {                                                              \
    return u32(scalar(T(u16(a)), T(u16(b)))) | u32(scalar(T(u16(a >> 16)), T(u16(b >> 16)))) << 16; \
  }
#define TG_PAIR_OF_HALVES(name, scalar, instruction)                  \
  TG_PAIR(name, scalar)                                               \
  template <>                                                         \
  TG_FUNCTION u32 name<half>(u32 a, u32 b) {                          \
    asm(instruction ".f16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b)); \
    return a;                                                         \
  }
TG_PAIR_OF_HALVES(pair_add, add, "add")
TG_PAIR_OF_HALVES(pair_subtract, subtract, "sub")
TG_PAIR_OF_HALVES(pair_multiply, multiply, "mul")
TG_PAIR(pair_min, lesser)
TG_PAIR(pair_max, greater)
#endif

// for: pair_from_float8 pair_to_float8
template <class T>
constexpr bool is_e4m3 = false;
template <>
constexpr bool is_e4m3<e4m3> = true;
template <class T>
TG_FUNCTION u32 pair_from_float8(u32 bytes) {
#ifdef TG_NATIVE_FLOAT8
  if constexpr (is_e4m3<T>)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(u16(bytes)));
  else
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(bytes) : "h"(u16(bytes)));
  return bytes;
#else
  return u32(to_half(to_float(T(u8(bytes))))) | u32(to_half(to_float(T(u8(bytes >> 8))))) << 16;
#endif
}
template <class T>
TG_FUNCTION u32 pair_to_float8(u32 first, u32 second) {
  const float low = bit_cast<float>(first), high = bit_cast<float>(second);
#ifdef TG_NATIVE_FLOAT8
  u16 bytes;
  if constexpr (is_e4m3<T>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
#else
  return is_e4m3<T> ? u32(to_e4m3(low)) | u32(to_e4m3(high)) << 8 : u32(to_e5m2(low)) | u32(to_e5m2(high)) << 8;
#endif
}

// for: abs exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sin cos tan tanh floor ceil trunc round
// for: asin acos atan sinh cosh asinh acosh atanh
#define TG_UNARY(name, library)                               \
  TG_FUNCTION float name(float x) { return ::library##f(x); } \
  TG_FUNCTION double name(double x) { return ::library(x); }
TG_UNARY(abs, fabs)
TG_UNARY(exp, exp)
TG_UNARY(exp2, exp2)
TG_UNARY(exp10, exp10)
TG_UNARY(log, log)
TG_UNARY(log2, log2)
TG_UNARY(log10, log10)
TG_UNARY(log1p, log1p)
TG_UNARY(sqrt, sqrt)
TG_UNARY(rsqrt, rsqrt)
TG_UNARY(sin, sin)
TG_UNARY(cos, cos)
TG_UNARY(tan, tan)
TG_UNARY(tanh, tanh)
TG_UNARY(floor, floor)
TG_UNARY(ceil, ceil)
TG_UNARY(trunc, trunc)
TG_UNARY(round, rint)
TG_UNARY(asin, asin)
TG_UNARY(acos, acos)
TG_UNARY(atan, atan)
TG_UNARY(sinh, sinh)
TG_UNARY(cosh, cosh)
TG_UNARY(asinh, asinh)
TG_UNARY(acosh, acosh)
TG_UNARY(atanh, atanh)

// for: pow fmod copysign atan2 hypot ldexp
#define TG_BINARY(name)                                                \
  TG_FUNCTION float name(float x, float y) { return ::name##f(x, y); } \
  TG_FUNCTION double name(double x, double y) { return ::name(x, y); }
TG_BINARY(pow)
TG_BINARY(fmod)
TG_BINARY(copysign)
TG_BINARY(atan2)
TG_BINARY(hypot)
TG_FUNCTION float ldexp(float x, int n) { return ::ldexpf(x, n); }
TG_FUNCTION double ldexp(double x, int n) { return ::ldexp(x, n); }

// for: isnan isinf isfinite
template <class T>
TG_FUNCTION bool isnan(T x) {
  return x != x;
}
template <class T>
TG_FUNCTION bool isinf(T x) {
  return ::fabs(x) == T(bit_cast<float>(0x7f800000));
}
template <class T>
TG_FUNCTION bool isfinite(T x) {
  return ::fabs(x) < T(bit_cast<float>(0x7f800000));
}

// for: mask_and_set mask_and_flip
// An instruction holds one constant, so ptxas would make two of `x & mask | bits` before it spent a register.
#define TG_MASKED(name, table)                                                    \
  TG_FUNCTION u32 name(u32 x, u32 mask, u32 bits) {                               \
    asm("lop3.b32 %0, %0, %1, %2, " #table ";" : "+r"(x) : "r"(mask), "r"(bits)); \
    return x;                                                                     \
  }
TG_MASKED(mask_and_set, 0xea)
TG_MASKED(mask_and_flip, 0x6a)

// for: popcount clz
TG_FUNCTION int popcount(u32 x) { return __popc(x); }
TG_FUNCTION int popcount(u64 x) { return __popcll(x); }
TG_FUNCTION int clz(u32 x) { return __clz(x); }
TG_FUNCTION int clz(u64 x) { return __clzll(x); }

// for: fast_exp2 fast_log2 fast_reciprocal fast_sqrt fast_rsqrt fast_sin fast_cos
#define TG_FAST(name, instruction)                                  \
  TG_FUNCTION float name(float x) {                                 \
    asm(#instruction ".approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); \
    return x;                                                       \
  }
TG_FAST(fast_exp2, ex2)
TG_FAST(fast_log2, lg2)
TG_FAST(fast_reciprocal, rcp)
TG_FAST(fast_sqrt, sqrt)
TG_FAST(fast_rsqrt, rsqrt)
TG_FAST(fast_sin, sin)
TG_FAST(fast_cos, cos)

// for: erf
// Minimax fits of erf(x) / x - 1 and of log2(1 - erf(x)) / x, within 2 units in the last place. Evaluating both is
// quicker than choosing each coefficient, as the library's function does.
TG_FUNCTION double erf(double x) { return ::erf(x); }
TG_FUNCTION float erf(float x) {
  const float size = ::fabsf(x), square = x * x;
  float near = ::fmaf(-0.000600379426f, square, 0.00499585317f);
  near = ::fmaf(::fmaf(near, square, -0.0267685801f), square, 0.11281877f);
  near = ::fmaf(::fmaf(near, square, -0.376125008f), square, 0.128379151f);
  float far = ::fmaf(::fmaf(-1.6940432e-05f, size, 0.000472702726f), size, -0.00528195314f);
  far = ::fmaf(::fmaf(far, size, 0.0343356468f), size, -0.153327271f);
  far = ::fmaf(::fmaf(far, size, -0.91629523f), size, -1.62830365f);
  asm("{.reg .pred is_far; setp.ge.f32 is_far, %1, 0.92; selp.f32 %0, %2, %3, is_far;}"  // `?:` would branch.
      : "=f"(x)
      : "f"(size), "f"(::copysignf(1.0f - fast_exp2(far * size), x)), "f"(::fmaf(near, x, x)));
  return x;
}

// for: divide
// The built-in division branches for each element, and calls a slow routine on such values as 1 / inf, which an
// activation meets all the time. This has no branch, and shares its first half between dividends.
TG_FUNCTION float divide(float a, float b, bool is_at_least_one = false) {
  const float scale = is_at_least_one ? 1.0f : ::fabsf(b) > 0x1p126f ? 0.25f : ::fabsf(b) < 0x1p-126f ? 0x1p24f : 1.0f;
  b *= scale;
  const float rough = is_at_least_one ? fast_reciprocal(b * 0.25f) * 0.25f : fast_reciprocal(b);
  const float reciprocal = ::fmaf(::fmaf(-b, rough, 1.0f), rough, rough);
  a *= scale;
  const float estimate = a * rough;
  const float quotient = ::fmaf(::fmaf(-b, estimate, a), reciprocal, estimate);
  return ::fabsf(quotient) > 0.0f ? quotient : estimate;  // Zeros and infinities are right in the estimate alone.
}

// for: exact_add exact_subtract exact_multiply exact_divide exact_fma exact_sqrt
#define TG_ROUNDED(f, ...)           \
  (mode == 0   ? f##_rn(__VA_ARGS__) \
   : mode == 1 ? f##_rz(__VA_ARGS__) \
   : mode == 2 ? f##_ru(__VA_ARGS__) \
               : f##_rd(__VA_ARGS__))
#define TG_EXACT(T, prefix, fused)                                                           \
  TG_FUNCTION T exact_add(T a, T b, int mode) { return TG_ROUNDED(prefix##add, a, b); }      \
  TG_FUNCTION T exact_subtract(T a, T b, int mode) { return TG_ROUNDED(prefix##sub, a, b); } \
  TG_FUNCTION T exact_multiply(T a, T b, int mode) { return TG_ROUNDED(prefix##mul, a, b); } \
  TG_FUNCTION T exact_divide(T a, T b, int mode) { return TG_ROUNDED(prefix##div, a, b); }   \
  TG_FUNCTION T exact_fma(T a, T b, T c, int mode) { return TG_ROUNDED(fused, a, b, c); }    \
  TG_FUNCTION T exact_sqrt(T a, int mode) { return TG_ROUNDED(prefix##sqrt, a); }
TG_EXACT(float, __f, __fmaf)
TG_EXACT(double, __d, __fma)

// for:
}  // namespace tg
