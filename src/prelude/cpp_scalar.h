// What follows scalar.h in C++ and CUDA, which have `double` and pointers with no address space.
namespace tg {

// An inexact result gets an odd last bit, so that rounding it again to a narrower type equals rounding once.
TG_FUNCTION float to_odd(double x) {
  const float nearest = float(x);
  const double back = nearest;
  const u32 toward_zero = bit_cast<u32>(nearest) - (x < 0 ? back < x : back > x);
  return bit_cast<float>(toward_zero | (back != x));
}
TG_FUNCTION float to_odd(u64 x) { return to_odd(double(x >> 53 ? (x & ~2047ull) | (x & 2047 ? 2048 : 0) : x)); }
TG_FUNCTION float to_odd(i64 x) { return x < 0 ? -to_odd(0 - u64(x)) : to_odd(u64(x)); }

}  // namespace tg
