// An AMD device's half of the scalar prelude, which follows scalar.h. Names in __ocml are of AMD's device library.
namespace tg {

TG_FUNCTION float to_float(half x) { return bit_cast<_Float16>(x); }
TG_FUNCTION half to_half(float x) { return bit_cast<half>(_Float16(x)); }
TG_FUNCTION float to_float(bfloat16 x) { return bit_cast<float>(u32(x) << 16); }
TG_FUNCTION bfloat16 to_bfloat16(float x) {
#ifdef __gfx950__
  return bit_cast<bfloat16>(__bf16(x));
#else
  const u32 bits = bit_cast<u32>(x);
  return bfloat16((x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fff0000) >> 16);
#endif
}

TG_FUNCTION float min(float a, float b) { return __builtin_fminf(a, b); }
TG_FUNCTION float max(float a, float b) { return __builtin_fmaxf(a, b); }
TG_FUNCTION double min(double a, double b) { return __builtin_fmin(a, b); }
TG_FUNCTION double max(double a, double b) { return __builtin_fmax(a, b); }

// for: add subtract multiply lesser greater
// The compiler finds the instructions on float16 by itself, and must not fuse them.
#define TG_NARROW(name, result)                                                     \
  TG_FUNCTION half name(half x, half y) {                                           \
    _Pragma("clang fp contract(off)") const float a = to_float(x), b = to_float(y); \
    return to_half(result);                                                         \
  }                                                                                 \
  TG_FUNCTION bfloat16 name(bfloat16 x, bfloat16 y) {                               \
    const float a = to_float(x), b = to_float(y);                                   \
    return to_bfloat16(result);                                                     \
  }
TG_NARROW(add, a + b)
TG_NARROW(subtract, a - b)
TG_NARROW(multiply, (a * b))
TG_NARROW(lesser, min(a, b))
TG_NARROW(greater, max(a, b))

// for: abs sqrt floor ceil trunc round copysign ldexp isnan isinf isfinite
#define TG_BUILT_IN(name, builtin)                                      \
  TG_FUNCTION float name(float x) { return __builtin_##builtin##f(x); } \
  TG_FUNCTION double name(double x) { return __builtin_##builtin(x); }
TG_BUILT_IN(abs, fabs)
TG_BUILT_IN(sqrt, sqrt)
TG_BUILT_IN(floor, floor)
TG_BUILT_IN(ceil, ceil)
TG_BUILT_IN(trunc, trunc)
TG_BUILT_IN(round, rint)
TG_FUNCTION float copysign(float x, float y) { return __builtin_copysignf(x, y); }
TG_FUNCTION double copysign(double x, double y) { return __builtin_copysign(x, y); }
TG_FUNCTION float ldexp(float x, int n) { return __builtin_ldexpf(x, n); }
TG_FUNCTION double ldexp(double x, int n) { return __builtin_ldexp(x, n); }
#define TG_CLASS(name)                                           \
  TG_FUNCTION bool name(float x) { return __builtin_##name(x); } \
  TG_FUNCTION bool name(double x) { return __builtin_##name(x); }
TG_CLASS(isnan)
TG_CLASS(isinf)
TG_CLASS(isfinite)

// for: exp exp2 exp10 log log2 log10 log1p rsqrt sin cos tan tanh erf asin acos atan sinh cosh asinh acosh atanh
#define TG_LIBRARY(T, name, suffix)                    \
  extern "C" __device__ T __ocml_##name##_##suffix(T); \
  TG_FUNCTION T name(T x) { return __ocml_##name##_##suffix(x); }
#define TG_UNARY(name) TG_LIBRARY(float, name, f32) TG_LIBRARY(double, name, f64)
// The compiler has accurate code of its own for these, on float.
#define TG_DOUBLE(name)         \
  TG_LIBRARY(double, name, f64) \
  TG_FUNCTION float name(float x) { return __builtin_##name##f(x); }
// clang-format off
TG_DOUBLE(exp) TG_DOUBLE(exp2) TG_DOUBLE(log) TG_DOUBLE(log2) TG_DOUBLE(log10)
TG_UNARY(exp10) TG_UNARY(log1p) TG_UNARY(rsqrt) TG_UNARY(sin) TG_UNARY(cos) TG_UNARY(tan) TG_UNARY(tanh) TG_UNARY(erf)
TG_UNARY(asin) TG_UNARY(acos) TG_UNARY(atan) TG_UNARY(sinh) TG_UNARY(cosh)
TG_UNARY(asinh) TG_UNARY(acosh) TG_UNARY(atanh)

// for: pow fmod atan2 hypot
#define TG_OF_TWO(T, name, suffix)                        \
  extern "C" __device__ T __ocml_##name##_##suffix(T, T); \
  TG_FUNCTION T name(T x, T y) { return __ocml_##name##_##suffix(x, y); }
#define TG_BINARY(name) TG_OF_TWO(float, name, f32) TG_OF_TWO(double, name, f64)
TG_BINARY(pow) TG_BINARY(fmod) TG_BINARY(atan2) TG_BINARY(hypot)

// for: popcount clz
TG_FUNCTION int popcount(u32 x) { return __builtin_popcount(x); }
// clang-format on
TG_FUNCTION int popcount(u64 x) { return __builtin_popcountll(x); }
TG_FUNCTION int clz(u32 x) { return x ? __builtin_clz(x) : 32; }
TG_FUNCTION int clz(u64 x) { return x ? __builtin_clzll(x) : 64; }

// for: fast_exp2 fast_log2 fast_reciprocal fast_sqrt fast_rsqrt fast_sin fast_cos
TG_FUNCTION float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TG_FUNCTION float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
TG_FUNCTION float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
TG_FUNCTION float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }
TG_FUNCTION float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
TG_FUNCTION float fast_sin(float x) { return __builtin_sinf(x); }
TG_FUNCTION float fast_cos(float x) { return __builtin_cosf(x); }

// for: mask_and_set mask_and_flip
TG_FUNCTION u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }
TG_FUNCTION u32 mask_and_flip(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }

// for: divide
TG_FUNCTION float divide(float a, float b, bool /*is_at_least_one*/ = false) { return a / b; }

// for: exact_add exact_subtract exact_multiply exact_divide exact_fma exact_sqrt
// The device rounds to nearest. For another mode, a float's operation is done in double and then stepped to the right
// side of the exact result, which is `wide + lost`. The emitter refuses those modes for a double.
TG_FUNCTION float directed(double wide, double lost, int mode) {
  const float nearest = float(wide);
  const double excess = wide == nearest ? lost : wide - nearest;
  const bool goes_up = mode == 2 || (mode == 1 && wide < 0);
  if (!(goes_up ? excess > 0 : excess < 0)) return nearest;
  return bit_cast<float>(bit_cast<int>(nearest) + (goes_up == (wide > 0) ? 1 : -1));
}
TG_FUNCTION float directed_sum(double a, double b, int mode) {
#pragma clang fp contract(off)
  const double sum = a + b, of_b = sum - a;
  if (sum == 0) return float(mode == 3 ? -(-a - b) : sum);
  return directed(sum, (a - (sum - of_b)) + (b - of_b), mode);
}
#define TG_EXACT(name, symbol, otherwise)                                           \
  template <class T>                                                                \
  TG_FUNCTION T exact_##name(T a, T b, int mode) {                                  \
    _Pragma("clang fp contract(off)") return mode == 0 ? a symbol b : T(otherwise); \
  }
TG_EXACT(add, +, directed_sum(a, b, mode))
TG_EXACT(subtract, -, directed_sum(a, -b, mode))
TG_EXACT(multiply, *, directed(double(a) * b, 0, mode))
TG_EXACT(divide, /, directed(double(a) / b, 0, mode))
TG_FUNCTION double exact_fma(double a, double b, double c, int) { return __builtin_fma(a, b, c); }
TG_FUNCTION float exact_fma(float a, float b, float c, int mode) {
  return mode == 0 ? __builtin_fmaf(a, b, c) : directed_sum(double(a) * b, c, mode);
}
template <class T>
TG_FUNCTION T exact_sqrt(T a, int mode) {
  return mode == 0 ? sqrt(a) : T(directed(sqrt(double(a)), 0, mode));
}

// for:
}  // namespace tg
