#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "support/dtype.h"
#include "support/integers.h"

namespace tegula {

/// Where a tensor's memory is.
struct Device {
  enum class Kind : uint8_t { Host, Cuda, Hip, Vulkan, Other };
  Kind kind = Kind::Host;
  int index = 0;

  /// Whether its work goes in streams, and other libraries keep arrays there.
  bool has_streams() const { return kind == Kind::Cuda || kind == Kind::Hip; }
  bool operator==(const Device&) const = default;
};

/// "cpu", "cuda:0", "hip:0" or "vulkan".
std::string to_string(const Device& device);

/// As `volume`, without its list: every call of a kernel multiplies strides.
inline int64_t saturating_product(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

/// The addresses from `first` up to, but without, `last`.
struct ByteRange {
  uint64_t first = 0;
  uint64_t last = 0;
};

/// What a caller gave for one parameter, not yet checked.
struct Argument {
  enum class Kind : uint8_t {
    Absent,  ///< An output that is still to be allocated.
    None,    ///< No tensor, for a parameter that the kernel never touches.
    Tensor,
    Number,
    Other,
  };
  Kind kind = Kind::Absent;
  /// For messages: the type of an Other, the element type of a tensor without `type`, or an integer past 64 bits.
  std::string description;

  // A number.
  double real = 0;
  bool is_integer = false;
  std::optional<__int128> integer;  ///< Empty if it fits neither int64 nor uint64.

  // A tensor.
  uint64_t address = 0;
  std::optional<DType> type;  ///< Empty if the language has no such type. Two 4-bit elements count as one.
  int64_t element_bytes = 0;
  Shape shape;
  Shape byte_strides;
  Device device;
  bool read_only = false;

  bool is_empty() const { return std::ranges::find(shape, 0) != shape.end(); }
  /// The bytes from a tensor's lowest element to the end of its highest.
  ByteRange span() const;
};

/// Whether two elements of a tensor have one address. Its strides are multiples of an element.
bool overlaps_itself(const Argument& tensor);
/// Whether two tensors are the same elements in the same order.
bool same_elements(const Argument& a, const Argument& b);
/// Whether two tensors have a byte in common. Views that interleave, such as two halves of each row, have none. Strides
/// too tangled to decide quickly count as sharing.
bool share_memory(const Argument& a, const Argument& b);

}  // namespace tegula
