// What foreign source can count on, in CUDA, in HIP and on the host: TileLang's names for element types.
#ifdef __CUDACC_RTC__
#include <stdint.h>
#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define TG_CUDA_TYPES
#endif
#elif defined(__HIP__)
// Before ROCm 7, hiprtc defines some of these, and not as <stdint.h> does. Under other names, neither can clash.
#define int8_t tg_int8_t
#define int16_t tg_int16_t
#define int32_t tg_int32_t
#define int64_t tg_int64_t
#define uint8_t tg_uint8_t
#define uint16_t tg_uint16_t
#define uint32_t tg_uint32_t
#define uint64_t tg_uint64_t
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
#else
#include <math.h>
#include <stdint.h>
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))
using tg::max;
using tg::min;
#endif
#define TL_DEVICE __device__ __forceinline__
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;

namespace tg {

// A float of 8 or 16 bits. Arithmetic on it is done in float, and rounded.
template <class Bits>
struct Narrow {
  Bits bits;
  Narrow() = default;
  template <class Number>
  TG_FUNCTION explicit Narrow(Number x) {
    round(float(x), bits);
  }
  TG_FUNCTION operator float() const { return tg::to_float(bits); }
  TG_FUNCTION Narrow operator-() const { return Narrow(-float(*this)); }
#define TG_OPERATOR(SIGN)                                                                                \
  friend TG_FUNCTION Narrow operator SIGN(Narrow a, Narrow b) { return Narrow(float(a) SIGN float(b)); } \
  TG_FUNCTION Narrow& operator SIGN##=(Narrow b) { return *this = *this SIGN b; }
  TG_OPERATOR(+)
  TG_OPERATOR(-)
  TG_OPERATOR(*)
  TG_OPERATOR(/)
#undef TG_OPERATOR
#ifdef TG_CUDA_TYPES
  TG_FUNCTION __half to_half() const { return __float2half(*this); }
  TG_FUNCTION __nv_bfloat16 to_nv_bfloat16() const { return __float2bfloat16(*this); }
#endif

 private:
  static TG_FUNCTION void round(float x, half& to) { to = tg::to_half(x); }
  static TG_FUNCTION void round(float x, bfloat16& to) { to = tg::to_bfloat16(x); }
  static TG_FUNCTION void round(float x, e4m3& to) { to = tg::to_e4m3(x); }
  static TG_FUNCTION void round(float x, e5m2& to) { to = tg::to_e5m2(x); }
  static TG_FUNCTION void round(float x, e4m3fnuz& to) { to = tg::to_e4m3fnuz(x); }
  static TG_FUNCTION void round(float x, e5m2fnuz& to) { to = tg::to_e5m2fnuz(x); }
  static TG_FUNCTION void round(float x, e8m0& to) { to = tg::to_e8m0(x); }
};

template <class T>
TG_FUNCTION T* address(T* pointer) {
  return pointer;
}

#if defined(__CUDACC_RTC__) || defined(__HIP__) || defined(TG_CHECKED)
// The positions that a whole kernel of the user's sees. Every thread of a block stores the same values.
struct KernelFrame {
  struct Triple {
    u32 x, y, z;
  };
  Triple block, grid, threads;
  TG_FUNCTION Triple thread() const {
    return {threadIdx.x % threads.x, threadIdx.x / threads.x % threads.y, threadIdx.x / threads.x / threads.y};
  }
};
TG_FUNCTION KernelFrame& kernel_frame() {
  __shared__ KernelFrame frame;
  return frame;
}
TG_FUNCTION void enter_kernel(u32 x, u32 grid_x, u32 threads_x, u32 y, u32 grid_y, u32 threads_y, u32 z, u32 grid_z,
                              u32 threads_z) {
  kernel_frame() = {{x, y, z}, {grid_x, grid_y, grid_z}, {threads_x, threads_y, threads_z}};
}
#endif

}  // namespace tg

typedef tg::Narrow<tg::half> half_t;
typedef tg::Narrow<tg::bfloat16> bfloat16_t;
typedef tg::Narrow<tg::e4m3> fp8_e4_t;
typedef tg::Narrow<tg::e5m2> fp8_e5_t;
typedef tg::Narrow<tg::e4m3fnuz> fp8_e4_fnuz_t;
typedef tg::Narrow<tg::e5m2fnuz> fp8_e5_fnuz_t;
typedef tg::Narrow<tg::e8m0> fp8_e8_t;
#if !defined(TG_CUDA_TYPES) && !defined(__HIPCC_RTC__)
typedef half_t half;
#endif
