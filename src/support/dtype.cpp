#include "support/dtype.h"

#include <array>

namespace tegula {
namespace {

struct Description {
  std::string_view name;
  int bits;
};

// In the order of the enumeration.
constexpr std::array<Description, 21> kTypes{{
    {"bool", 8},
    {"int4", 4},
    {"int8", 8},
    {"int16", 16},
    {"int32", 32},
    {"int64", 64},
    {"uint8", 8},
    {"uint16", 16},
    {"uint32", 32},
    {"uint64", 64},
    {"float4_e2m1fn", 4},
    {"float8_e4m3fn", 8},
    {"float8_e5m2", 8},
    {"float8_e8m0fnu", 8},
    {"float16", 16},
    {"bfloat16", 16},
    {"float32", 32},
    {"float64", 64},
    {"uint4", 4},
    {"float8_e4m3fnuz", 8},
    {"float8_e5m2fnuz", 8},
}};

}  // namespace

std::string_view name_of(DType type) { return kTypes[static_cast<size_t>(type)].name; }

int bits_of(DType type) { return kTypes[static_cast<size_t>(type)].bits; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t index = 0; index < kTypes.size(); ++index) {
    if (kTypes[index].name == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

int64_t wrap(int64_t value, DType type) {
  if (type == DType::Bool) return value != 0;
  const int spare = 64 - bits_of(type);
  const uint64_t raised = static_cast<uint64_t>(value) << spare;
  return is_signed(type) ? static_cast<int64_t>(raised) >> spare : static_cast<int64_t>(raised >> spare);
}

}  // namespace tegula
