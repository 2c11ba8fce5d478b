#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace tegula {

/// An element type. A Bool takes a byte in memory; the 4-bit types are packed two to a byte, low half first.
enum class DType : uint8_t {
  Bool,
  Int4,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float4E2M1,
  Float8E4M3,
  Float8E5M2,
  Float8E8M0,
  Float16,
  BFloat16,
  Float32,
  Float64,
  UInt4,
  Float8E4M3Fnuz,
  Float8E5M2Fnuz,
};

/// The language's name for the type, such as "float8_e4m3fn".
std::string_view name_of(DType type);
/// The inverse of `name_of`.
std::optional<DType> dtype_named(std::string_view name);
int bits_of(DType type);
inline int bytes_of(DType type) { return (bits_of(type) + 7) / 8; }

inline bool is_signed(DType type) { return type >= DType::Int4 && type <= DType::Int64; }
inline bool is_unsigned(DType type) { return (type >= DType::UInt8 && type <= DType::UInt64) || type == DType::UInt4; }
inline bool is_integer(DType type) { return is_signed(type) || is_unsigned(type); }
/// Whether it is a float8 of AMD's, with no infinity and one zero. The code of minus zero is its NaN.
inline bool is_fnuz(DType type) { return type == DType::Float8E4M3Fnuz || type == DType::Float8E5M2Fnuz; }
inline bool is_float(DType type) { return (type >= DType::Float4E2M1 && type <= DType::Float64) || is_fnuz(type); }

/// `value` wrapped into an integer type or Bool. A UInt64 keeps its bits.
int64_t wrap(int64_t value, DType type);

}  // namespace tegula
