#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "support/dtype.h"

namespace tegula {

/// How a float narrower than 32 bits is stored.
struct SmallFloat {
  std::string_view name;
  int fraction_bits;
  int bias;
  uint32_t largest_finite;
  uint32_t largest;   ///< The bits of the largest magnitude that a finite value rounds to.
  uint32_t infinity;  ///< Or the largest finite magnitude, where there is no infinity.
  uint32_t nan;
};

/// Empty for every other type.
std::optional<SmallFloat> small_float(DType type);
/// The code of `value`, rounded as a cast rounds.
uint32_t bits_in(const SmallFloat& format, DType type, double value);
/// The bits of `value` in any float type, rounded to nearest; empty if it is outside the type's range.
std::optional<uint64_t> encode_float(double value, DType type);

}  // namespace tegula
