// Scalar types and the operations on them that are the same on every device.
// Before this text come i64, u64, half and TG_FUNCTION, which qualifies a function that is always inlined.
namespace tg {

typedef signed char i8;
typedef short i16;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;

// Enumerations rather than classes, so that compilers treat them as the integers they are.
enum class bfloat16 : u16 {};
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};
enum class e4m3fnuz : u8 {};
enum class e5m2fnuz : u8 {};
enum class e8m0 : u8 {};

template <class To, class From>
TG_FUNCTION To bit_cast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class T>
TG_FUNCTION T as_is(T a) {
  return a;
}
template <class T>
TG_FUNCTION T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
TG_FUNCTION T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
TG_FUNCTION T magnitude(T a) {
  return a < 0 ? T(0 - u64(a)) : a;
}

// Division never traps: by zero the quotient and the remainder are 0, and the lowest value over -1 wraps.
template <class T>
TG_FUNCTION T trunc_div(T a, T b) {
  return b == 0 ? T(0) : T(-1) < 0 && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}
template <class T>
TG_FUNCTION T trunc_mod(T a, T b) {
  return b == 0 || (T(-1) < 0 && b == T(-1)) ? T(0) : T(a % b);
}
template <class T>
TG_FUNCTION T floor_div(T a, T b) {
  const T rest = trunc_mod(a, b);
  return T(trunc_div(a, b) - (rest != 0 && (rest ^ b) < 0));
}
template <class T>
TG_FUNCTION T floor_mod(T a, T b) {
  const T rest = trunc_mod(a, b);
  return T(rest != 0 && (rest ^ b) < 0 ? rest + b : rest);
}

// The bits of a finite magnitude in a format with this many fraction bits and this exponent bias, to nearest even.
template <int Fraction, int Bias>
TG_FUNCTION u32 encode(u32 magnitude) {
  const int cut = 23 - Fraction;
  const u32 normal = (magnitude - ((127 - Bias) << 23) + (1 << (cut - 1)) - 1 + (magnitude >> cut & 1)) >> cut;
  // The last bit of this float weighs as much as the format's smallest subnormal, so adding it does the rounding.
  const u32 anchor = (127 + 1 - Bias + cut) << 23;
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(anchor)) - anchor;
  return int(magnitude) < (127 + 1 - Bias) << 23 ? subnormal : normal;
}
// The inverse, as the bits of a float. No step handles a subnormal float, which many processors do slowly.
template <int Fraction, int Bias>
TG_FUNCTION u32 decode(u32 magnitude) {
  const u32 normal = (magnitude << (23 - Fraction)) + ((127 - Bias) << 23);
  const float subnormal = float(int(magnitude)) * bit_cast<float>((127 + 1 - Bias - Fraction) << 23);
  return int(magnitude) < 1 << Fraction ? bit_cast<u32>(subnormal) : normal;
}
// Rounds with saturation at `largest`; NaN becomes `nan`. Bit `Sign` of the result is the sign.
template <int Fraction, int Bias, int Sign>
TG_FUNCTION u8 saturate(float x, float largest, u32 nan) {
  const int magnitude = bit_cast<int>(x) & 0x7fffffff;
  const u32 finite = encode<Fraction, Bias>(min(magnitude, bit_cast<int>(largest)));
  return u8((magnitude > 0x7f800000 ? nan : finite) | bit_cast<u32>(x) >> 31 << Sign);
}

#ifndef TG_NATIVE_FLOAT8
TG_FUNCTION e4m3 to_e4m3(float x) { return e4m3(saturate<3, 7, 7>(x, 448.0f, 0x7f)); }
TG_FUNCTION e5m2 to_e5m2(float x) { return e5m2(saturate<2, 15, 7>(x, 57344.0f, 0x7f)); }
TG_FUNCTION float to_float(e4m3 x) {
  const u32 magnitude = u32(x) & 0x7f;
  return bit_cast<float>((magnitude == 0x7f ? 0x7fc00000 : decode<3, 7>(magnitude)) | u32(x) >> 7 << 31);
}
TG_FUNCTION float to_float(e5m2 x) {
  const u32 magnitude = u32(x) & 0x7f;
  return bit_cast<float>((magnitude >= 0x7c ? 0x7f800000 | magnitude << 21 : decode<2, 15>(magnitude)) |
                         u32(x) >> 7 << 31);
}
#endif

// These have one zero, and the code of minus zero is their NaN.
#define TG_FNUZ(T, Fraction, Bias, largest)                                                                          \
  TG_FUNCTION T to_##T(float x) {                                                                                    \
    const u8 code = saturate<Fraction, Bias, 7>(x, largest, 0x80);                                                   \
    return T(code == 0x80 && x == x ? 0 : code);                                                                     \
  }                                                                                                                  \
  TG_FUNCTION float to_float(T x) {                                                                                  \
    return bit_cast<float>(u32(x) == 0x80 ? 0x7fc00000 : decode<Fraction, Bias>(u32(x) & 0x7f) | u32(x) >> 7 << 31); \
  }
TG_FNUZ(e4m3fnuz, 3, 8, 240.0f)
TG_FNUZ(e5m2fnuz, 2, 16, 57344.0f)

// A bare exponent: the nearest power of two to the magnitude, halves going up.
TG_FUNCTION e8m0 to_e8m0(float x) {
  const int magnitude = bit_cast<int>(x) & 0x7fffffff;
  return e8m0(magnitude > 0x7f800000 ? 255 : magnitude < 0x600000 ? 0 : min((magnitude + 0x400000) >> 23, 254));
}

TG_FUNCTION float to_float(e8m0 x) {
  // The highest code is NaN and the lowest is subnormal. Both have the first bit of the fraction set.
  return bit_cast<float>(u32(x) << 23 | (u32(x) - 1 < 254 ? 0 : 0x400000));
}

}  // namespace tg
