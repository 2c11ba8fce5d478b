#include "support/small_float.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tegula {
namespace {

/// The significand's leading one carries into the exponent's field, which also rounds up across a power of two.
double code_of_magnitude(const SmallFloat& format, double value) {
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const double units = std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  return std::ldexp(exponent + format.bias - 1, format.fraction_bits) + units;
}

}  // namespace

std::optional<SmallFloat> small_float(DType type) {
  switch (type) {
    case DType::Float8E4M3: return SmallFloat{"e4m3", 3, 7, 0x7e, 0x7e, 0x7e, 0x7f};
    case DType::Float8E5M2: return SmallFloat{"e5m2", 2, 15, 0x7b, 0x7b, 0x7c, 0x7f};
    case DType::Float8E4M3Fnuz: return SmallFloat{"e4m3fnuz", 3, 8, 0x7f, 0x7f, 0x7f, 0x80};
    case DType::Float8E5M2Fnuz: return SmallFloat{"e5m2fnuz", 2, 16, 0x7f, 0x7f, 0x7f, 0x80};
    case DType::Float8E8M0: return SmallFloat{"e8m0", 0, 127, 0xfe, 0xfe, 0xfe, 0xff};
    case DType::Float16: return SmallFloat{"half", 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7fff};
    case DType::BFloat16: return SmallFloat{"bfloat16", 7, 127, 0x7f7f, 0x7f80, 0x7f80, 0x7fff};
    default: return std::nullopt;
  }
}

uint32_t bits_in(const SmallFloat& format, DType type, double value) {
  if (std::isnan(value)) return format.nan;
  const uint32_t sign = std::signbit(value) && type != DType::Float8E8M0 ? 1U << (bits_of(type) - 1) : 0;
  if (std::isinf(value)) return sign | format.infinity;
  const auto size = static_cast<uint32_t>(std::min<double>(code_of_magnitude(format, value), format.largest));
  return size == 0 && is_fnuz(type) ? 0 : sign | size;
}

std::optional<uint64_t> encode_float(double value, DType type) {
  if (type == DType::Float64) return std::bit_cast<uint64_t>(value);
  if (type == DType::Float32) {
    constexpr double kRoundsToInfinity = 0x1.ffffffp127;
    if (std::isfinite(value) && std::abs(value) >= kRoundsToInfinity) return std::nullopt;
    return std::bit_cast<uint32_t>(static_cast<float>(value));
  }
  const auto format = small_float(type);
  if (!format || (type == DType::Float8E8M0 && value <= 0)) return std::nullopt;
  const bool fits = std::isfinite(value) ? code_of_magnitude(*format, value) <= format->largest_finite
                                         : std::isnan(value) || format->infinity != format->largest_finite;
  return fits ? std::optional<uint64_t>(bits_in(*format, type, value)) : std::nullopt;
}

}  // namespace tegula
