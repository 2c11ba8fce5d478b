// The vocabulary of CUDA kernels that is the same on the device and in the simulator.
namespace tg {

enum Combiner { Add, Max, Min, And, Or };
enum Order { Relaxed, Acquire, Release, AcquireRelease, Sequential };
enum Eviction { EvictNormal, EvictFirst, EvictLast };

// for: acquires releases
TG_FUNCTION constexpr bool acquires(Order order) { return order != Relaxed && order != Release; }
TG_FUNCTION constexpr bool releases(Order order) { return order != Relaxed && order != Acquire; }

// for: Plain
// T without const. As a parameter's type it takes no part in deduction.
template <class T>
struct Plain {
  typedef T Type;
};
template <class T>
struct Plain<const T> : Plain<T> {};

// for: combine
// The second argument picks the type.
TG_FUNCTION half narrow(float x, half) { return to_half(x); }
TG_FUNCTION bfloat16 narrow(float x, bfloat16) { return to_bfloat16(x); }
TG_FUNCTION e4m3 narrow(float x, e4m3) { return to_e4m3(x); }
TG_FUNCTION e5m2 narrow(float x, e5m2) { return to_e5m2(x); }
TG_FUNCTION e4m3fnuz narrow(float x, e4m3fnuz) { return to_e4m3fnuz(x); }
TG_FUNCTION e5m2fnuz narrow(float x, e5m2fnuz) { return to_e5m2fnuz(x); }
TG_FUNCTION e8m0 narrow(float x, e8m0) { return to_e8m0(x); }

template <Combiner How, class T>
TG_FUNCTION T combine(T a, T b) {
  if constexpr (__is_enum(T)) {
    return narrow(combine<How>(to_float(a), to_float(b)), T());
  } else if constexpr (How == Add) {
    return T(a + b);
  } else if constexpr (How == Max) {
    return max(a, b);
  } else if constexpr (How == Min) {
    return min(a, b);
  } else {
    return T(How == And ? a & b : a | b);
  }
}

// for:
}  // namespace tg
