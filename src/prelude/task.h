// What a block needs to run as a task of a host thread.
#include <stdio.h>

#if defined(__clang__)
#define TG_VECTORIZE _Pragma("clang loop vectorize(enable) unroll(disable)")
#define TG_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
// GCC would unroll a short loop before it tries to vectorise it.
#define TG_VECTORIZE _Pragma("GCC unroll 1")
#define TG_INDEPENDENT _Pragma("GCC ivdep") TG_VECTORIZE
#endif

namespace tg {

// An argument lies in the low bytes of its word.
template <class T>
TG_FUNCTION T argument(u64 word) {
  return bit_cast<T>(word);
}

template <class T>
TG_FUNCTION T atomic_load(T* cell, int order) {
  T value;
  __atomic_load(cell, &value, order);
  return value;
}
template <class T>
TG_FUNCTION void atomic_store(T* cell, T value, int order) {
  __atomic_store(cell, &value, order);
}
// Stores `wanted` if the cell still has the bits of `seen`; else updates `seen` and gives false.
template <class T>
TG_FUNCTION bool atomic_replace(T* cell, T& seen, T wanted, int order) {
  return __atomic_compare_exchange(cell, &seen, &wanted, true, order, __ATOMIC_RELAXED);
}

}  // namespace tg
