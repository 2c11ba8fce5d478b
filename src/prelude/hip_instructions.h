// Atomics, waves, barriers and matrix instructions on an AMD device. A wave has TG_WAVE lanes; a warp always has 32.
namespace tg {

// for: tensor_at
template <class T>
TG_FUNCTION T* tensor_at(u64 address) {
  return (T*)(__attribute__((address_space(1))) T*)address;
}

// for: atomic atomic_fetch atomic_load atomic_store add_vector
constexpr int kDeviceScope = 4;
// The compiler's number for the ordering of an access that reads, writes or does both.
TG_FUNCTION constexpr int ordering(Order order, bool reads, bool writes) {
  if (order == Sequential) return __ATOMIC_SEQ_CST;
  if (reads && acquires(order)) return writes && releases(order) ? __ATOMIC_ACQ_REL : __ATOMIC_ACQUIRE;
  return writes && releases(order) ? __ATOMIC_RELEASE : __ATOMIC_RELAXED;
}
TG_FUNCTION u8* as_bits(const void* at, char (*)[1]) { return (u8*)at; }
TG_FUNCTION u16* as_bits(const void* at, char (*)[2]) { return (u16*)at; }
TG_FUNCTION u32* as_bits(const void* at, char (*)[4]) { return (u32*)at; }
TG_FUNCTION u64* as_bits(const void* at, char (*)[8]) { return (u64*)at; }
template <class T>
TG_FUNCTION auto* as_bits(T* at) {
  return as_bits(at, (char(*)[sizeof(T)]) nullptr);
}

template <Order Ordering = Relaxed, class T>
TG_FUNCTION T atomic_load(const T* at) {
  constexpr int kOrder = ordering(Ordering, true, false);
  return bit_cast<T>(__hip_atomic_load(as_bits(at), kOrder, kDeviceScope));
}
template <Order Ordering = Relaxed, class T>
TG_FUNCTION void atomic_store(T* at, typename Plain<T>::Type value) {
  constexpr int kOrder = ordering(Ordering, false, true);
  __hip_atomic_store(as_bits(at), *as_bits(&value), kOrder, kDeviceScope);
}
template <Combiner How, Order Ordering = Relaxed, class T>
TG_FUNCTION T atomic_fetch(T* at, typename Plain<T>::Type value) {
  constexpr int kOrder = ordering(Ordering, true, true);
  if constexpr (sizeof(T) < 4 || (How != Add && !__is_integral(T))) {
    auto expected = __hip_atomic_load(as_bits(at), __ATOMIC_RELAXED, kDeviceScope);
    while (true) {
      const T before = bit_cast<T>(expected), after = combine<How>(before, value);
      if (__hip_atomic_compare_exchange_strong(as_bits(at), &expected, *as_bits(&after), kOrder, __ATOMIC_RELAXED,
                                               kDeviceScope)) {
        return before;
      }
    }
  } else if constexpr (How == Add) {
    return __hip_atomic_fetch_add(at, value, kOrder, kDeviceScope);
  } else if constexpr (How == Max) {
    return __hip_atomic_fetch_max(at, value, kOrder, kDeviceScope);
  } else if constexpr (How == Min) {
    return __hip_atomic_fetch_min(at, value, kOrder, kDeviceScope);
  } else if constexpr (How == And) {
    return __hip_atomic_fetch_and(at, value, kOrder, kDeviceScope);
  } else {
    return __hip_atomic_fetch_or(at, value, kOrder, kDeviceScope);
  }
}
template <Combiner How, Order Ordering = Relaxed, class T>
TG_FUNCTION void atomic(T* at, typename Plain<T>::Type value) {
  atomic_fetch<How, Ordering>(at, value);
}
template <int Count, class T>
TG_FUNCTION void add_vector(T* to, const T* from) {
#pragma unroll
  for (int i = 0; i < Count; i++) atomic<Add>(to + i, from[i]);
}

// for: print fail
#ifndef __HIPCC_RTC__
extern "C" __device__ int printf(const char*, ...);
#endif
template <class... Values>
TG_FUNCTION void print(const char* format, Values... values) {
#pragma clang diagnostic ignored "-Wformat-security"
  printf(format, values...);
}
TG_FUNCTION void fail(const char* message, const char* file, int line) {
  printf("%s:%d: assertion failed: %s\n", file, line, message);
  __builtin_trap();
}

// for: shuffle shuffle_xor shuffle_up shuffle_down read_lane
template <class T>
TG_FUNCTION T read_lane(T value, int lane) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}
// A lane whose source is past its run of `width` lanes keeps its own value. Only the compiler's runs exceed a warp.
#define TG_SHUFFLE(name, source)                                         \
  template <class T>                                                     \
  TG_FUNCTION T name(T value, int given, int width) {                    \
    const int own = threadIdx.x % TG_WAVE, end = (own & -width) + width; \
    given &= max(width, 32) - 1;                                         \
    return read_lane(value, source);                                     \
  }
TG_SHUFFLE(shuffle, end - width + (given & (width - 1)))
TG_SHUFFLE(shuffle_xor, given < width || (own ^ given) < end ? own ^ given : own)
TG_SHUFFLE(shuffle_up, own - given >= end - width ? own - given : own)
TG_SHUFFLE(shuffle_down, own + given < end ? own + given : own)

// for: ballot
TG_FUNCTION u32 ballot(bool value) {
#if TG_WAVE == 64
  return u32(__builtin_amdgcn_ballot_w64(value) >> (threadIdx.x & 32));
#else
  return __builtin_amdgcn_ballot_w32(value);
#endif
}

// for: warp_index
template <int Warps = 0, bool Uniform = true>
TG_FUNCTION int warp_index() {
  return __builtin_amdgcn_readfirstlane(threadIdx.x / TG_WAVE);
}

// for: elect
TG_FUNCTION bool elect() { return threadIdx.x % 32 == 0; }

// for: sync_warp sync_wave
// A wave runs in step, so only the compiler needs holding back.
TG_FUNCTION void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
TG_FUNCTION void sync_warp() { sync_wave(); }

// for: sync_block
TG_FUNCTION void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// for: sync_shared
// Orders shared memory alone, so that loads from tensors stay in flight. Older compilers cannot say that.
TG_FUNCTION void sync_shared() {
#if __clang_major__ >= 19
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else
  sync_block();
#endif
}

// for: sync_grid
extern "C" __device__ __attribute__((convergent)) void __ockl_grid_sync();
TG_FUNCTION void sync_grid() { __ockl_grid_sync(); }

// for: wave_product
// Each overload of `issue` is one instruction, 16 x 16 x K, whose registers it takes as a Factor each and as Sums.
template <int K>
struct Depth {};
template <class Registers>
TG_FUNCTION Registers registers_at(const void* first) {
  Registers registers;
  __builtin_memcpy(&registers, first, sizeof(registers));
  return registers;
}
#define TG_ISSUE(K, C, A, B, Factor, builtin, ...)                                \
  TG_FUNCTION void issue(Depth<K>, C* sums, const A* left, const B* right) {      \
    const Factor a = registers_at<Factor>(left), b = registers_at<Factor>(right); \
    auto c = registers_at<Vector<C, 256 / TG_WAVE>>(sums);                        \
    c = __builtin_amdgcn_##builtin(__VA_ARGS__);                                  \
    __builtin_memcpy(sums, &c, sizeof(c));                                        \
  }
#define TG_MFMA(K, C, A, B, Factor, name) TG_ISSUE(K, C, A, B, Factor, mfma_##name, a, b, c, 0, 0, 0)
#define TG_WMMA(K, C, A, B, Factor, name) TG_ISSUE(K, C, A, B, Factor, wmma_##name, a, b, c)
#define TG_FLOAT8(KIND, K, E4, E5, Factor, prefix, suffix) \
  KIND(K, float, E4, E4, Factor, prefix##_fp8_fp8##suffix) \
  KIND(K, float, E4, E5, Factor, prefix##_fp8_bf8##suffix) \
  KIND(K, float, E5, E4, Factor, prefix##_bf8_fp8##suffix) \
  KIND(K, float, E5, E5, Factor, prefix##_bf8_bf8##suffix)
template <int Count>
using Halves = Vector<_Float16, Count>;
template <int Count>
using Shorts = Vector<short, Count>;
template <int Count>
using Words = Vector<int, Count>;

#if TG_WAVE == 64
TG_MFMA(16, float, half, half, Halves<4>, f32_16x16x16f16)
TG_MFMA(16, float, bfloat16, bfloat16, Shorts<4>, f32_16x16x16bf16_1k)
TG_MFMA(32, int, i8, i8, long, i32_16x16x32_i8)
TG_MFMA(4, float, float, float, float, f32_16x16x4f32)
TG_MFMA(4, double, double, double, double, f64_16x16x4f64)
#endif
#if defined(__gfx942__)
typedef Vector<float, 2> TwoFloats;
TG_MFMA(8, float, float, float, TwoFloats, f32_16x16x8_xf32)
TG_FLOAT8(TG_MFMA, 32, e4m3fnuz, e5m2fnuz, long, f32_16x16x32, )
#elif defined(__gfx950__)
typedef Vector<__bf16, 8> EightBfloats;
TG_MFMA(32, float, half, half, Halves<8>, f32_16x16x32_f16)
TG_MFMA(32, float, bfloat16, bfloat16, EightBfloats, f32_16x16x32_bf16)
TG_MFMA(64, int, i8, i8, Words<4>, i32_16x16x64_i8)
TG_FLOAT8(TG_MFMA, 32, e4m3, e5m2, long, f32_16x16x32, )
// With scales of zero, the compiler picks the form that has none.
#define TG_DEEP(A, B)                                                                                \
  TG_ISSUE(128, float, A, B, Words<8>, mfma_scale_f32_16x16x128_f8f6f4, a, b, c, __is_same(A, e5m2), \
           __is_same(B, e5m2), 0, 0, 0, 0)
TG_DEEP(e4m3, e4m3)
TG_DEEP(e4m3, e5m2)
TG_DEEP(e5m2, e4m3)
TG_DEEP(e5m2, e5m2)
#elif defined(__GFX11__)
TG_WMMA(16, float, half, half, Halves<16>, f32_16x16x16_f16_w32)
TG_WMMA(16, float, bfloat16, bfloat16, Shorts<16>, f32_16x16x16_bf16_w32)
TG_ISSUE(16, int, i8, i8, Words<4>, wmma_i32_16x16x16_iu8_w32, true, a, true, b, c, false)
TG_ISSUE(16, int, u8, u8, Words<4>, wmma_i32_16x16x16_iu8_w32, false, a, false, b, c, false)
#elif defined(__GFX12__)
TG_WMMA(16, float, half, half, Halves<8>, f32_16x16x16_f16_w32_gfx12)
TG_WMMA(16, float, bfloat16, bfloat16, Shorts<8>, f32_16x16x16_bf16_w32_gfx12)
TG_FLOAT8(TG_WMMA, 16, e4m3, e5m2, Words<2>, f32_16x16x16, _w32_gfx12)
TG_ISSUE(16, int, i8, i8, Words<2>, wmma_i32_16x16x16_iu8_w32_gfx12, true, a, true, b, c, false)
TG_ISSUE(16, int, u8, u8, Words<2>, wmma_i32_16x16x16_iu8_w32_gfx12, false, a, false, b, c, false)
#endif

#ifdef __GFX11__
constexpr int kSharing = 1;
#else
constexpr int kSharing = TG_WAVE / 16;  // How many lanes share a line of a factor.
#endif

// Every value of a float8 is a float16. In vectors, the device widens two with each instruction.
template <int Count, class T>
TG_FUNCTION Shorts<Count> as_halves(const T* elements) {
  typedef Shorts<Count> Bits;
  const Bits code = __builtin_convertvector(registers_at<Vector<u8, Count>>(elements), Bits);
  const Bits size = code & 0x7f, sign = code >> 7 << 15, nan = 0x7e00;
  if constexpr (__is_same(T, e5m2)) return code << 8;
  if constexpr (__is_same(T, e5m2fnuz)) return code == 0x80 ? nan : sign | (size < 8 ? size << 7 : (size - 4) << 8);
  const Bits scaled = Bits(Halves<Count>(sign | size << 7) * _Float16(__is_same(T, e4m3) ? 256 : 128));
  return (__is_same(T, e4m3) ? size == 0x7f : code == 0x80) ? nan : scaled;
}
// For float8 types that no instruction of this depth takes.
template <int K, class A, class B>
TG_FUNCTION void issue(Depth<K> depth, float* sums, const A* left, const B* right) {
  static_assert(sizeof(A) == 1, "the device has no such matrix instruction");
  const auto a = as_halves<K / kSharing>(left), b = as_halves<K / kSharing>(right);
  issue(depth, sums, (const half*)&a, (const half*)&b);
}

// The elements of `c` and of `a` lie `Step` apart.
template <int K, int Step, class C, class A, class B>
TG_FUNCTION void wave_product(C* c, const A* a, const B* b) {
  if constexpr (Step == 1) {
    issue(Depth<K>(), c, a, b);
  } else {
    C sums[256 / TG_WAVE];
    A left[K / kSharing];
#pragma unroll
    for (int i = 0; i < K / kSharing; i++) left[i] = a[i * Step];
#pragma unroll
    for (int i = 0; i < 256 / TG_WAVE; i++) sums[i] = c[i * Step];
    issue(Depth<K>(), sums, left, b);
#pragma unroll
    for (int i = 0; i < 256 / TG_WAVE; i++) c[i * Step] = sums[i];
  }
}

// for: join_halves
// Lane l holds the eight even elements of a line, and lane l + 16 the odd ones. Both get all sixteen.
template <class T>
TG_FUNCTION void join_halves(T* whole, const T* own) {
  struct Half {
    T elements[8];
  } given;
  __builtin_memcpy(&given, own, sizeof(given));
  const Half even = read_lane(given, threadIdx.x % 16), odd = read_lane(given, threadIdx.x % 16 + 16);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    whole[2 * i] = even.elements[i];
    whole[2 * i + 1] = odd.elements[i];
  }
}

// for:
}  // namespace tg
