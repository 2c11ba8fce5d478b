// Metal's half of the prelude.
namespace tg {

TG_FUNCTION float to_float(half x) { return float(x); }
TG_FUNCTION half to_half(float x) { return half(x); }
TG_FUNCTION float to_float(bfloat16 x) { return as_type<float>(u32(x) << 16); }
TG_FUNCTION float to_float(float x) { return x; }
TG_FUNCTION float min(float a, float b) { return metal::precise::fmin(a, b); }
TG_FUNCTION float max(float a, float b) { return metal::precise::fmax(a, b); }

// for: to_bfloat16
TG_FUNCTION bfloat16 to_bfloat16(float x) {
  const u32 upper = as_type<u32>(x) >> 16, lower = as_type<u32>(x) & 0xffff;
  return bfloat16(metal::isnan(x) ? upper | 0x40 : upper + (lower + (upper & 1) > 0x8000 ? 1 : 0));
}

// for: to_odd
// The bits that a float cannot hold leave a mark in its last, so that rounding it again equals rounding once.
TG_FUNCTION float to_odd(u64 x) {
  const u64 last = u64(1) << max(40 - int(metal::clz(x)), 0);
  return float((x & (last - 1)) != 0 ? (x & ~(last - 1)) | last : x);
}
TG_FUNCTION float to_odd(i64 x) { return x < 0 ? -to_odd(0 - u64(x)) : to_odd(u64(x)); }

// for: exp exp2 exp10 log log2 log10 sqrt rsqrt sin cos tan tanh asin acos atan sinh cosh asinh acosh atanh
// for: abs floor ceil trunc round pow fmod atan2 copysign ldexp
#define TG_PRECISE(name, own) \
  TG_FUNCTION float name(float x) { return metal::precise::own(x); }
// clang-format off
TG_PRECISE(exp, exp) TG_PRECISE(exp2, exp2) TG_PRECISE(exp10, exp10) TG_PRECISE(log, log) TG_PRECISE(log2, log2)
TG_PRECISE(log10, log10) TG_PRECISE(sqrt, sqrt) TG_PRECISE(rsqrt, rsqrt) TG_PRECISE(sin, sin) TG_PRECISE(cos, cos)
TG_PRECISE(tan, tan) TG_PRECISE(tanh, tanh) TG_PRECISE(asin, asin) TG_PRECISE(acos, acos) TG_PRECISE(atan, atan)
TG_PRECISE(sinh, sinh) TG_PRECISE(cosh, cosh) TG_PRECISE(asinh, asinh) TG_PRECISE(acosh, acosh)
TG_PRECISE(atanh, atanh) TG_PRECISE(abs, fabs) TG_PRECISE(floor, floor) TG_PRECISE(ceil, ceil)
TG_PRECISE(trunc, trunc) TG_PRECISE(round, rint)
TG_FUNCTION float pow(float x, float y) { return metal::precise::pow(x, y); }
// clang-format on
TG_FUNCTION float fmod(float x, float y) { return metal::precise::fmod(x, y); }
TG_FUNCTION float atan2(float y, float x) { return metal::precise::atan2(y, x); }
TG_FUNCTION float copysign(float x, float y) { return metal::copysign(x, y); }
TG_FUNCTION float ldexp(float x, int n) { return metal::ldexp(x, n); }

// for: isnan isinf isfinite
TG_FUNCTION bool isnan(float x) { return metal::isnan(x); }
TG_FUNCTION bool isinf(float x) { return metal::isinf(x); }
TG_FUNCTION bool isfinite(float x) { return metal::isfinite(x); }

// for: log1p
// The quotient makes up for the rounding of 1 + x.
TG_FUNCTION float log1p(float x) {
  const float sum = 1.0f + x;
  return sum == 1.0f || (x > 0.0f && isinf(x)) ? x : log(sum) * (x / (sum - 1.0f));
}

// for: hypot
TG_FUNCTION float hypot(float x, float y) {
  if (isinf(x) || isinf(y)) return as_type<float>(0x7f800000u);
  const float scale = max(abs(x), abs(y));
  return scale == 0.0f ? abs(x + y) : scale * sqrt((x / scale) * (x / scale) + (y / scale) * (y / scale));
}

// for: erf
// The Taylor series below 1, and from there formula 7.1.26 of Abramowitz and Stegun.
TG_FUNCTION float erf(float x) {
  if (abs(x) < 1.0f) {
    float sum = 0.0f;
    for (int n = 10; n >= 0; --n) sum = 1.0f / float(2 * n + 1) - sum * x * x / float(n + 1);
    return 1.12837917f * x * sum;
  }
  const float t = 1.0f / (1.0f + 0.3275911f * abs(x));
  const float tail = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  return copysign(1.0f - t * tail * exp(-x * x), x);
}

// for: fast_exp2 fast_log2 fast_reciprocal fast_sqrt fast_rsqrt fast_sin fast_cos
// Metal's fast functions promise nothing for an infinity, and masks give exp2 many.
TG_FUNCTION float fast_exp2(float x) { return metal::precise::exp2(x); }
TG_FUNCTION float fast_log2(float x) { return metal::precise::log2(x); }
TG_FUNCTION float fast_reciprocal(float x) { return 1.0f / x; }
TG_FUNCTION float fast_sqrt(float x) { return metal::precise::sqrt(x); }
TG_FUNCTION float fast_rsqrt(float x) { return metal::precise::rsqrt(x); }
TG_FUNCTION float fast_sin(float x) { return metal::fast::sin(x); }
TG_FUNCTION float fast_cos(float x) { return metal::fast::cos(x); }

// for: exact_add exact_subtract exact_multiply exact_divide exact_fma exact_sqrt
// To nearest. Written as an fma, an operation cannot be fused with another.
TG_FUNCTION float exact_add(float a, float b, int) { return metal::fma(a, 1.0f, b); }
TG_FUNCTION float exact_subtract(float a, float b, int) { return metal::fma(a, 1.0f, -b); }
TG_FUNCTION float exact_multiply(float a, float b, int) { return metal::fma(a, b, -0.0f); }
TG_FUNCTION float exact_divide(float a, float b, int) { return metal::precise::divide(a, b); }
TG_FUNCTION float exact_fma(float a, float b, float c, int) { return metal::fma(a, b, c); }
TG_FUNCTION float exact_sqrt(float a, int) { return metal::precise::sqrt(a); }

// for: popcount clz
template <class T>
TG_FUNCTION int popcount(T x) {
  return int(metal::popcount(x));
}
template <class T>
TG_FUNCTION int clz(T x) {
  return int(metal::clz(x));
}

// for: tile
// A buffer of this many bytes in the block's memory.
template <class T, int Bytes>
TG_FUNCTION threadgroup T* tile(threadgroup bytes16* start) {
  return (threadgroup T*)start;
}

// for: shuffle
template <class T>
TG_FUNCTION T shuffle(T value, int lane) {
  union {
    u32 words[2];
    T value;
  } both = {{0, 0}};
  both.value = value;
  both.words[0] = metal::simd_shuffle(both.words[0], u16(lane));
  if (sizeof(T) > 4) both.words[1] = metal::simd_shuffle(both.words[1], u16(lane));
  return both.value;
}

// for: simdgroup_product
// c += a @ b on 8 x 8 tiles, of which a lane holds two elements. The specification has it for one type only.
template <class T>
TG_FUNCTION void simdgroup_product(thread float* c, thread T* a, thread T* b) {
  metal::simdgroup_matrix<float, 8, 8> left, right, sums;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    left.thread_elements()[i] = to_float(a[i]);
    right.thread_elements()[i] = to_float(b[i]);
    sums.thread_elements()[i] = c[i];
  }
  metal::simdgroup_multiply_accumulate(sums, left, right, sums);
#pragma unroll
  for (int i = 0; i < 2; ++i) c[i] = sums.thread_elements()[i];
}

// for:
}  // namespace tg
// for: tensor_product
// For an older system, Apple's header sizes the operands' tensors wrongly, and products are wrong in silence.
#if defined(__METAL_VERSION__) && defined(__ENVIRONMENT_OS_VERSION_MIN_REQUIRED__)
#if __ENVIRONMENT_OS_VERSION_MIN_REQUIRED__ < 260200
#error "this kernel needs a deployment target of macOS 26.2 or later: pass -mmacosx-version-min=26.2"
#endif
#endif
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

namespace tg {

TG_FUNCTION half native(half x) { return x; }
TG_FUNCTION bfloat native(bfloat16 x) { return as_type<bfloat>(u16(x)); }

// Declares the operation `op` at 16 x 32 x 16, and its cooperative tensors `left`, `right` and `sums`.
#define TG_TENSORS(Input, TransposeLeft, TransposeRight)                                                  \
  typedef mpp::tensor_ops::matmul2d_descriptor Descriptor;                                                \
  constexpr auto shape =                                                                                  \
      Descriptor(16, 32, 16, TransposeLeft, TransposeRight, true, Descriptor::mode::multiply_accumulate); \
  mpp::tensor_ops::matmul2d<shape, metal::execution_simdgroup> op;                                        \
  auto left = op.template get_left_input_cooperative_tensor<Input, Input, float>();                       \
  auto right = op.template get_right_input_cooperative_tensor<Input, Input, float>();                     \
  auto sums = op.template get_destination_cooperative_tensor<metal::remove_addrspace_t<decltype(left)>,   \
                                                             metal::remove_addrspace_t<decltype(right)>, float>()

// c += a @ b. A cooperative tensor cannot be in an array, so the lanes' elements are copied in and out.
template <bool TransposeLeft, bool TransposeRight, class T>
TG_FUNCTION void tensor_product(thread float* c, thread T* a, thread T* b) {
  typedef decltype(native(a[0])) Input;
  TG_TENSORS(Input, TransposeLeft, TransposeRight);
#pragma unroll
  for (int i = 0; i < 8; ++i) left[i] = native(a[i]);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    right[i] = native(b[i]);
    sums[i] = c[i];
  }
  op.run(left, right, sums);
#pragma unroll
  for (int i = 0; i < 16; ++i) c[i] = sums[i];
}

}  // namespace tg
