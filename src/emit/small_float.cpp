#include "emit/small_float.h"

#include <algorithm>
#include <cmath>

namespace tegula {

std::optional<SmallFloat> small_float(DType type) {
  switch (type) {
    case DType::Float4E2M1: return SmallFloat{"e2m1", 1, 1, 7, 7, 7};
    case DType::Float8E4M3: return SmallFloat{"e4m3", 3, 7, 0x7e, 0x7e, 0x7f};
    case DType::Float8E5M2: return SmallFloat{"e5m2", 2, 15, 0x7b, 0x7c, 0x7f};
    case DType::Float8E8M0: return SmallFloat{"e8m0", 0, 127, 0xfe, 0xfe, 0xff};
    case DType::Float16: return SmallFloat{"half", 10, 15, 0x7c00, 0x7c00, 0x7fff};
    case DType::BFloat16: return SmallFloat{"bfloat16", 7, 127, 0x7f80, 0x7f80, 0x7fff};
    default: return std::nullopt;
  }
}

uint32_t bits_in(const SmallFloat& format, DType type, double value) {
  if (std::isnan(value)) return format.nan;
  const uint32_t sign = std::signbit(value) && type != DType::Float8E8M0 ? 1U << (bits_of(type) - 1) : 0;
  if (std::isinf(value)) return sign | format.infinity;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const double units = std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  const double magnitude = std::ldexp(exponent + format.bias - 1, format.fraction_bits) + units;
  return sign | static_cast<uint32_t>(std::min<double>(magnitude, format.largest));
}

}  // namespace tegula
