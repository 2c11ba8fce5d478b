// Stands in for <metal_stdlib>, as far as kernels use it. The host's own prelude comes first, in namespace `sim`.

// ---- Pointers. The simulator puts these in place of `device T*`, `threadgroup T*` and `thread T*`.
namespace checked {

using sim::Index;
using tegula::simulator::Space;
using tegula::simulator::Span;
using tegula::simulator::Use;

// The last line of a kernel that named an element, which is where it called the prelude.
static thread_local int last_line;

template <class T>
struct Reference {
  sim::Place place;
  typedef typename sim::Plain<T>::Type Value;
  __attribute__((noinline)) operator Value() const {
    return *(Value*)sim::reach(place.span, place.offset, place.line, sizeof(T), Use::Read);
  }
  __attribute__((noinline)) void operator=(const Value& value) const {
    *(T*)sim::reach(place.span, place.offset, place.line, sizeof(T), Use::Write, &value) = value;
  }
  void operator=(const Reference& other) const { *this = other.operator Value(); }
};

// Indexing counts as a read. No cast changes the address space.
template <class T, Space In>
struct Pointer {
  sim::Place place;
  explicit Pointer(const Span& span) : place{span, 0, 0} {}
  template <class Other>
  explicit Pointer(const Pointer<Other, In>& other) : place(other.place) {}
  template <class Variable>
  explicit Pointer(Variable* variable, int line = __builtin_LINE()) requires(In == Space::Local)
      : Pointer(Span{(char*)variable, sizeof(Variable), Space::Unwatched, line}) {}

  __attribute__((noinline)) Pointer operator+(Index index) const {
    Pointer moved = *this;
    moved.place.offset += index.value * sim::i64(sizeof(T));
    moved.place.line = last_line = index.line;
    return moved;
  }
  __attribute__((noinline)) T& operator[](Index index) const {
    const sim::i64 offset = place.offset + index.value * sim::i64(sizeof(T));
    return *(T*)sim::reach(place.span, offset, place.line ? place.line : index.line, sizeof(T), Use::Read);
  }
  Reference<T> operator*() const { return {place}; }
};
template <class T>
using Device = Pointer<T, Space::Global>;
template <class T>
using Threadgroup = Pointer<T, Space::Shared>;
template <class T>
using Thread = Pointer<T, Space::Local>;

// In place of a kernel's threadgroup array, which is one for the block and not one for each fiber.
template <class T, int Count>
struct Memory {
  int first = 0, line = 0;
  Memory operator+(Index index) const { return {int(index.value), index.line}; }
};

template <class T>
T argument(const T*, const Span& word) {
  T value;
  __builtin_memcpy((void*)&value, &word.base, sizeof(T));
  return value;
}
template <class T>
Device<T> argument(const Device<T>*, const Span& tensor) {
  return Device<T>(tensor);
}

// An operand of a product, in one lane.
struct Operands {
  const float *left, *right;
  float* sums;
};

// When all 32 lanes have come: sums += left @ right. `cell(operand, lane, index)` places the lanes' elements.
template <int M, int N, int K, class Cells>
__attribute__((noinline)) void multiply(Operands own, Cells cell) {
  void* lanes[32];
  if (!sim::host->meet_warp(&own, lanes, last_line)) return;
  float left[M][K], right[N][K];
  for (int lane = 0; lane < 32; lane++) {
    const Operands& its = *(Operands*)lanes[lane];
    for (int i = 0; i < M * K / 32; i++) left[cell(0, lane, i).row][cell(0, lane, i).column] = its.left[i];
    for (int i = 0; i < K * N / 32; i++) right[cell(1, lane, i).column][cell(1, lane, i).row] = its.right[i];
  }
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < M * N / 32; i++) {
      const tegula::simulator::Cell at = cell(2, lane, i);
      double sum = ((Operands*)lanes[lane])->sums[i];
      for (int k = 0; k < K; k++) sum += double(left[at.row][k]) * right[at.column][k];
      ((Operands*)lanes[lane])->sums[i] = float(sum);
    }
  }
}

inline int lane() { return sim::host->position(sim::Position::Thread) % 32; }

}  // namespace checked

namespace tg {

// In place of a thread's array.
template <class T, int Count>
struct Local : checked::Thread<T> {
  alignas(16) T elements[Count];
  sim::Mark marks[sizeof(elements)];
  __attribute__((noinline)) Local(int line = __builtin_LINE())
      : checked::Thread<T>(sim::Span{(char*)elements, sizeof(elements), sim::Space::Local, line}) {
    sim::leave_unwritten(elements, marks);
  }
};

template <class T, int Bytes, class Unit, int Count>
checked::Threadgroup<T> tile(checked::Memory<Unit, Count> memory) {
  const sim::Span all = {nullptr, Count * sizeof(Unit), sim::Space::Shared, memory.line};
  const sim::i64 offset = memory.first * sizeof(Unit);
  sim::locate({all, offset, memory.line}, Bytes, 1);
  return checked::Threadgroup<T>(sim::shared<T>(offset, Bytes, memory.line).span);
}

}  // namespace tg

// ---- Types.

#define __HAVE_BFLOAT__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef __INT64_TYPE__ int64_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned uint, uint32_t;
typedef __UINT64_TYPE__ uint64_t;
struct uint2 {
  uint x, y;
};
struct uint3 {
  uint x, y, z;
};
struct uint4 {
  uint x, y, z, w;
};
struct half {
  sim::host_half bits;
  half() = default;
  explicit half(float x) : bits(sim::to_half(x)) {}
  explicit operator float() const { return sim::to_float(bits); }
};
struct bfloat {
  sim::bfloat16 bits;
  explicit operator float() const { return sim::to_float(bits); }
};

template <class To, class From>
To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return sim::bit_cast<To>(from);
}

namespace metal {

// ---- Mathematics.

namespace precise {
#define TG_LIBRARY(name) \
  inline float name(float x) { return __builtin_##name##f(x); }
#define TG_LIBRARY2(name) \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }
// clang-format off
TG_LIBRARY(exp) TG_LIBRARY(exp2) TG_LIBRARY(log) TG_LIBRARY(log2) TG_LIBRARY(log10) TG_LIBRARY(sqrt) TG_LIBRARY(sin)
TG_LIBRARY(cos) TG_LIBRARY(tan) TG_LIBRARY(tanh) TG_LIBRARY(asin) TG_LIBRARY(acos) TG_LIBRARY(atan) TG_LIBRARY(sinh)
TG_LIBRARY(cosh) TG_LIBRARY(asinh) TG_LIBRARY(acosh) TG_LIBRARY(atanh) TG_LIBRARY(fabs) TG_LIBRARY(floor)
TG_LIBRARY(ceil) TG_LIBRARY(trunc) TG_LIBRARY(rint)
TG_LIBRARY2(pow) TG_LIBRARY2(fmod) TG_LIBRARY2(atan2) TG_LIBRARY2(fmin) TG_LIBRARY2(fmax)
inline float exp10(float x) { return pow(10, x); }
// clang-format on
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float divide(float x, float y) { return x / y; }
}  // namespace precise
namespace fast = precise;

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float copysign(float x, float y) { return __builtin_copysignf(x, y); }
inline float ldexp(float x, int n) { return __builtin_ldexpf(x, n); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline int popcount(unsigned long x) { return sim::popcount(sim::u64(x)); }
inline int clz(unsigned x) { return sim::clz(x); }
inline int clz(unsigned long x) { return sim::clz(sim::u64(x)); }

// ---- Barriers and simdgroups.

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { sim::host->sync_team(0, 0, true, line); }
inline void simdgroup_barrier(mem_flags, int line = __builtin_LINE()) { sim::host->sync_warp(line); }

inline uint simd_shuffle(uint value, unsigned short lane) {
  return lane < 32 ? uint(sim::host->shuffle(sim::Exchange::Index, value, lane, 32, checked::last_line)) : ~0u;
}
struct simd_vote {
  typedef unsigned long vote_t;
  vote_t bits;
  explicit operator vote_t() const { return bits; }
};
inline simd_vote simd_ballot(bool value, int line = __builtin_LINE()) {
  return {simd_vote::vote_t(sim::host->shuffle(sim::Exchange::Ballot, value, 0, 32, line))};
}

template <class T, int Columns, int Rows>
struct simdgroup_matrix {
  T elements[2] = {__builtin_nanf(""), __builtin_nanf("")};
  T* thread_elements() { return elements; }
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a, simdgroup_float8x8 b,
                                          simdgroup_float8x8 c) {
  checked::multiply<8, 8, 8>({a.elements, b.elements, c.elements},
                             [](int, int lane, int index) { return tegula::simulator::simdgroup_cell(lane, index); });
  d = c;
}

// ---- Atomics. A fiber is never interrupted, and blocks run one at a time.

enum memory_order { memory_order_relaxed };
template <class T>
struct atomic {
  typedef T Value;
  T value;
};
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

// The word that holds a buffer's last narrow elements may reach past its end, into the padding that the device has.
// `is_part` says that only one of them may be meant. It then races only where it changes a byte.
template <class T, sim::Space In, class Change>
T update(const checked::Pointer<atomic<T>, In>& at, sim::Use use, bool is_part, Change change) {
  const sim::Place& place = at.place;
  const int bytes = int(sim::max(sim::i64(1), sim::min(sim::i64(sizeof(T)), place.span.bytes - place.offset)));
  if (place.offset % sizeof(T) != 0) sim::host->reject(place, bytes, sizeof(T));
  char* address = sim::locate(place, bytes, 1);
  T before = 0;
  __builtin_memcpy(&before, address, bytes);
  const T after = change(before);
  if (In == sim::Space::Shared || !is_part) {
    sim::host->access(place, bytes, use, nullptr, sim::kWholeByte);
  } else if (use != sim::Use::AtomicLoad) {
    for (int byte = 0; byte < bytes; byte++) {
      const int halves = address[byte] != ((const char*)&after)[byte] ? sim::kWholeByte : 0;
      sim::host->access({place.span, place.offset + byte, place.line}, 1, sim::Use::AtomicStore, nullptr, halves);
    }
  }
  if (use != sim::Use::AtomicLoad) __builtin_memcpy(address, &after, bytes);
  sim::host->after_atomic(place, false, false, use == sim::Use::AtomicLoad);
  return before;
}
#define TG_ATOMIC(name, use, result)                                                                              \
  template <class T, sim::Space In>                                                                               \
  T atomic_##name##_explicit(checked::Pointer<atomic<T>, In> at, typename atomic<T>::Value value, memory_order) { \
    static_assert(T(0.5) == 0 || In == sim::Space::Global, "Metal has float atomics in device memory only");      \
    return update(at, sim::Use::use, false, [=](T old) { return T(result); });                                    \
  }
TG_ATOMIC(fetch_add, AtomicUpdate, old + value)
TG_ATOMIC(fetch_max, AtomicUpdate, sim::max(old, value))
TG_ATOMIC(fetch_min, AtomicUpdate, sim::min(old, value))
TG_ATOMIC(fetch_and, AtomicStore, old& value)
TG_ATOMIC(fetch_or, AtomicUpdate, old | value)
TG_ATOMIC(store, AtomicStore, value)
template <class T, sim::Space In>
T atomic_load_explicit(checked::Pointer<atomic<T>, In> at, memory_order) {
  return update(at, sim::Use::AtomicLoad, T(-1) > 0, [](T old) { return old; });
}
template <sim::Space In>
bool atomic_compare_exchange_weak_explicit(checked::Pointer<atomic_uint, In> at, uint* expected, uint value,
                                           memory_order, memory_order) {
  const uint wanted = *expected;
  *expected = update(at, sim::Use::AtomicUpdate, true, [=](uint old) { return old == wanted ? value : old; });
  return *expected == wanted;
}

}  // namespace metal

extern "C" void tegula_connect(const sim::Host* host) { sim::host = host; }
