#include "runtime/argument.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <span>

#include "support/error.h"

namespace tegula {
namespace {

/// Decides whether a number is a sum of multiples of some steps, each taken a limited number of times.
class SumSearch {
 public:
  void add(int64_t step, int64_t most_times) {
    if (step != 0 && most_times > 0) times_[std::abs(step)] += most_times;
  }

  bool may_reach(int64_t total) {
    Term below;
    for (const auto& [step, times] : times_) {
      terms_.push_back(below = {step, times, below.reach + step * times, std::gcd(below.divisor, step)});
    }
    return search(terms_, total);
  }

 private:
  struct Term {
    int64_t step = 0;
    int64_t times = 0;
    int64_t reach = 0;    ///< The largest sum of this term and the smaller ones,
    int64_t divisor = 0;  ///< and what divides every such sum.
  };

  bool search(std::span<const Term> terms, int64_t total) {
    if (terms.empty()) return total == 0;
    const Term& largest = terms.back();
    if (total % largest.divisor != 0) return false;
    const int64_t rest = largest.reach - largest.step * largest.times;
    const int64_t most = std::min(largest.times, floor_divide(total, largest.step));
    for (int64_t times = std::max<int64_t>(0, ceil_divide(total - rest, largest.step)); times <= most; ++times) {
      if (--budget_ < 0 || search(terms.first(terms.size() - 1), total - times * largest.step)) return true;
    }
    return false;
  }

  std::map<int64_t, int64_t> times_;
  std::vector<Term> terms_;
  int budget_ = 1 << 20;
};

/// A floating-point type's codes, without the sign.
struct FloatFormat {
  int fraction_bits;
  int bias;
  uint64_t largest;
  std::optional<uint64_t> infinity;
  std::optional<uint64_t> not_a_number;
  bool has_sign = true;
};

FloatFormat format_of(DType type) {
  switch (type) {
    case DType::Float4E2M1: return {1, 1, 0x7, {}, {}};
    case DType::Float8E4M3: return {3, 7, 0x7e, {}, 0x7f};
    case DType::Float8E5M2: return {2, 15, 0x7b, 0x7c, 0x7e};
    case DType::Float8E8M0: return {0, 127, 0xfe, {}, 0xff, false};
    case DType::Float16: return {10, 15, 0x7bff, 0x7c00, 0x7e00};
    case DType::BFloat16: return {7, 127, 0x7f7f, 0x7f80, 0x7fc0};
    case DType::Float32: return {23, 127, 0x7f7fffff, 0x7f800000, 0x7fc00000};
    default: internal_error(text("{} is not a narrow floating-point type", name_of(type)));
  }
}

}  // namespace

std::string to_string(const Device& device) {
  if (device.kind == Device::Kind::Other) return "a device that is neither the host nor a CUDA GPU";
  if (device.kind == Device::Kind::Vulkan) return "vulkan";
  return device.kind == Device::Kind::Host ? "cpu" : text("cuda:{}", device.index);
}

ByteRange Argument::span() const {
  if (is_empty()) return {address, address};
  ByteRange range{address, address + element_bytes};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (byte_strides[axis] < 0 ? range.first : range.last) += byte_strides[axis] * (shape[axis] - 1);
  }
  return range;
}

bool same_elements(const Argument& a, const Argument& b) {
  if (a.address != b.address || a.element_bytes != b.element_bytes || a.shape != b.shape) return false;
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] != 1 && a.byte_strides[axis] != b.byte_strides[axis]) return false;
  }
  return true;
}

bool share_memory(const Argument& a, const Argument& b) {
  const ByteRange one = a.span();
  const ByteRange other = b.span();
  if (std::max(one.first, other.first) >= std::min(one.last, other.last)) return false;
  // A common byte is some way above the first byte of one, and the rest of the way below the last of the other.
  SumSearch search;
  for (const Argument* tensor : {&a, &b}) {
    search.add(1, tensor->element_bytes - 1);
    for (size_t axis = 0; axis < tensor->shape.size(); ++axis) {
      search.add(tensor->byte_strides[axis], tensor->shape[axis] - 1);
    }
  }
  return search.may_reach(static_cast<int64_t>(other.last - 1 - one.first));
}

std::optional<uint64_t> encode_float(double value, DType type) {
  if (type == DType::Float64) return std::bit_cast<uint64_t>(value);
  const FloatFormat format = format_of(type);
  if (std::isnan(value)) return format.not_a_number;
  if (!format.has_sign && value <= 0) return std::nullopt;
  const uint64_t sign = std::signbit(value) ? uint64_t{1} << (bits_of(type) - 1) : 0;
  if (std::isinf(value)) return format.infinity ? std::optional(sign | *format.infinity) : std::nullopt;

  // The significand's leading one carries into the exponent's field, which also rounds up across a power of two.
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const double significand = std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  const uint64_t code =
      (static_cast<uint64_t>(exponent + format.bias - 1) << format.fraction_bits) + static_cast<uint64_t>(significand);
  return code <= format.largest ? std::optional(sign | code) : std::nullopt;
}

}  // namespace tegula
