// Addresses and atomics on an NVIDIA device.
namespace tg {

// for: shared_address
TG_FUNCTION u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// for: min max
#ifdef TG_CHOOSES_EXTREMES  // Set where ptxas would lose a negation in the instructions for them.
TG_FUNCTION int choose_if_less(int a, int b, int then, int otherwise) {
  asm("{.reg .pred p; setp.lt.s32 p, %1, %2; selp.b32 %0, %3, %4, p;}"
      : "=r"(then)
      : "r"(a), "r"(b), "r"(then), "r"(otherwise));
  return then;
}
#define TG_EXTREMES(T)                                                  \
  TG_FUNCTION T min(T a, T b) { return T(choose_if_less(b, a, b, a)); } \
  TG_FUNCTION T max(T a, T b) { return T(choose_if_less(a, b, b, a)); }
TG_EXTREMES(i8)
TG_EXTREMES(i16)
TG_EXTREMES(int)
#endif

// for: afresh
// `common + own`, computed where it is used. The compiler would otherwise hold each such address in a register of its
// own throughout a loop; this way all that have one `own` share a register.
template <class T>
TG_FUNCTION T* afresh(T* common, int own) {
  u32 address;
  asm volatile("{.reg .u32 sum; mov.u32 sum, _ZN2tg13shared_memoryE; add.u32 sum, sum, %1; add.u32 %0, sum, %2;}"
               : "=r"(address)
               : "r"(own * int(sizeof(T))), "r"(u32((char*)common - shared_memory)));
  return (T*)__cvta_shared_to_generic(address);
}

// for: tensor_at
template <class T>
TG_FUNCTION T* tensor_at(u64 address) {
  T* start;  // After a plain cast, NVRTC splits each vector that is stored through it into words.
  asm("mov.b64 %0, %1;" : "=l"(start) : "l"(address));
  __builtin_assume(__isGlobal(start));
  return start;
}

// for: fence_before fence_after
// An ordered atomic is a relaxed one between these two.
template <Order Ordering>
TG_FUNCTION void fence_before(bool writes) {
  if (Ordering == Sequential)
    asm volatile("fence.sc.gpu;" ::: "memory");
  else if (writes && releases(Ordering))
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}
template <Order Ordering>
TG_FUNCTION void fence_after() {
  if (acquires(Ordering)) asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// for: atomic_load atomic_store
template <Order Ordering = Relaxed, class T>
TG_FUNCTION T atomic_load(const T* at) {
  fence_before<Ordering>(false);
  // A fence also waits for the thread's earlier writes, which an acquiring load does not.
  if constexpr (acquires(Ordering) && sizeof(T) == 8) {
    u64 bits;
    asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(bits) : "l"(at) : "memory");
    return bit_cast<T>(bits);
  } else if constexpr (acquires(Ordering) && sizeof(T) == 4) {
    u32 bits;
    asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(bits) : "l"(at) : "memory");
    return bit_cast<T>(bits);
  } else {
    const T value = *(const volatile T*)at;
    fence_after<Ordering>();
    return value;
  }
}
template <Order Ordering = Relaxed, class T>
TG_FUNCTION void atomic_store(T* at, typename Plain<T>::Type value) {
  fence_before<Ordering>(true);
  *(volatile T*)at = value;
}

// for: atomic atomic_fetch
template <Combiner How>
struct By {};

// Where there is no instruction: compare and swap on the word that holds the element.
template <class Word, Combiner How, class T>
TG_FUNCTION T swap_in(T* at, T value) {
  const int place = sizeof(T) < sizeof(Word) ? u64(at) & 3 : 0;
  const Word mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T));
  Word* word = (Word*)((char*)at - place);
  for (Word expected = *(volatile Word*)word;;) {
    const T before = bit_cast<T>(expected >> 8 * place);
    union {
      Word bits;
      T element;
    } after = {0};
    after.element = combine<How>(before, value);
    const Word wanted = (expected & ~(mask << 8 * place)) | (after.bits & mask) << 8 * place;
    const Word found = atomicCAS(word, expected, wanted);
    if (found == expected) return before;
    expected = found;
  }
}
template <Combiner How, class T>
TG_FUNCTION T fetch(By<How>, T* at, T value) {
  if constexpr (sizeof(T) == 8)
    return swap_in<u64, How>(at, value);
  else
    return swap_in<u32, How>(at, value);
}
#define TG_FETCH(How, T, As) \
  TG_FUNCTION T fetch(By<How>, T* at, T value) { return T(atomic##How((As*)at, As(value))); }
#define TG_FETCH_INTEGER(T, Unsigned) \
  TG_FETCH(Add, T, Unsigned)          \
  TG_FETCH(And, T, Unsigned) TG_FETCH(Or, T, Unsigned) TG_FETCH(Max, T, T) TG_FETCH(Min, T, T)
TG_FETCH_INTEGER(int, u32)
TG_FETCH_INTEGER(u32, u32)
TG_FETCH_INTEGER(i64, u64)
TG_FETCH_INTEGER(u64, u64)
TG_FETCH(Add, float, float)
TG_FETCH(Add, double, double)

// ptxas makes a `red` of any of those whose result is unused.
template <Combiner How, class T>
TG_FUNCTION void reduce(By<How> how, T* at, T value) {
  fetch(how, at, value);
}
#define TG_ADD_NARROW(T, suffix)                                                                                   \
  TG_FUNCTION T fetch(By<Add>, T* at, T value) {                                                                   \
    u16 before;                                                                                                    \
    asm volatile("atom.add.noftz." #suffix " %0, [%1], %2;" : "=h"(before) : "l"(at), "h"(u16(value)) : "memory"); \
    return T(before);                                                                                              \
  }                                                                                                                \
  TG_FUNCTION void reduce(By<Add>, T* at, T value) {                                                               \
    asm volatile("red.add.noftz." #suffix " [%0], %1;" ::"l"(at), "h"(u16(value)) : "memory");                     \
  }
TG_ADD_NARROW(half, f16)
#if __CUDA_ARCH__ >= 900
TG_ADD_NARROW(bfloat16, bf16)
#endif

template <Combiner How, Order Ordering = Relaxed, class T>
TG_FUNCTION T atomic_fetch(T* at, typename Plain<T>::Type value) {
  fence_before<Ordering>(true);
  const T before = fetch(By<How>(), at, value);
  fence_after<Ordering>();
  return before;
}
template <Combiner How, Order Ordering = Relaxed, class T>
TG_FUNCTION void atomic(T* at, typename Plain<T>::Type value) {
  if constexpr (acquires(Ordering)) {
    atomic_fetch<How, Ordering>(at, value);
  } else {
    fence_before<Ordering>(true);
    reduce(By<How>(), at, value);
  }
}

// for: add_vector
#define TG_RED(type, operands, ...)                                                                           \
  asm volatile("red.global.add." type " [%0], " operands ";" ::"l"(__cvta_generic_to_global(to)), __VA_ARGS__ \
               : "memory")
#define TG_RED_PAIRS(pair)                                                              \
  const u32* w = (const u32*)from;                                                      \
  if constexpr (Count == 2) TG_RED("noftz." pair, "%1", "r"(w[0]));                     \
  if constexpr (Count == 4) TG_RED("noftz.v2." pair, "{%1, %2}", "r"(w[0]), "r"(w[1])); \
  if constexpr (Count == 8) TG_RED("noftz.v4." pair, "{%1, %2, %3, %4}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
template <int Count, class T>
TG_FUNCTION void add_vector(T* to, const T* from) {
#pragma unroll
  for (int i = 0; i < Count; i++) atomic<Add>(to + i, from[i]);
}
#if __CUDA_ARCH__ >= 900
template <int Count>
TG_FUNCTION void add_vector(float* to, const float* from) {
  if constexpr (Count == 2) TG_RED("v2.f32", "{%1, %2}", "f"(from[0]), "f"(from[1]));
  if constexpr (Count == 4)
    TG_RED("v4.f32", "{%1, %2, %3, %4}", "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]));
}
template <int Count>
TG_FUNCTION void add_vector(half* to, const half* from) {
  TG_RED_PAIRS("f16x2")
}
template <int Count>
TG_FUNCTION void add_vector(bfloat16* to, const bfloat16* from) {
  TG_RED_PAIRS("bf16x2")
}
#else
template <int Count>
TG_FUNCTION void add_vector(half* to, const half* from) {
#pragma unroll
  for (int i = 0; i < Count / 2; i++, to += 2) TG_RED("noftz.f16x2", "%1", "r"(((const u32*)from)[i]));
}
#endif

// for:
}  // namespace tg
