#include "runtime/argument.h"

#include <algorithm>
#include <cstdlib>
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

}  // namespace

std::string to_string(const Device& device) {
  if (device.kind == Device::Kind::Other) return "a device that is neither the host nor a CUDA or HIP GPU";
  if (device.kind == Device::Kind::Vulkan) return "vulkan";
  if (device.kind == Device::Kind::Hip) return text("hip:{}", device.index);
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

bool overlaps_itself(const Argument& tensor) {
  const size_t rank = tensor.shape.size();
  const auto step = [&](size_t axis) { return std::abs(tensor.byte_strides[axis]); };
  for (size_t axis = 0; axis < rank; ++axis) {
    // Of the axes on which two such elements differ, let this be the one with the longest step. The others undo it.
    const auto is_shorter = [&](size_t other) { return std::pair(step(other), other) < std::pair(step(axis), axis); };
    int64_t reach = 0;
    for (size_t other = 0; other < rank; ++other)
      reach += is_shorter(other) ? step(other) * (tensor.shape[other] - 1) : 0;
    if (tensor.shape[axis] == 1 || step(axis) > reach) continue;
    SumSearch search;
    search.add(step(axis), tensor.shape[axis] - 2);
    for (size_t other = 0; other < rank; ++other) {
      if (is_shorter(other)) search.add(step(other), 2 * (tensor.shape[other] - 1));
    }
    if (search.may_reach(reach - step(axis))) return true;
  }
  return false;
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

}  // namespace tegula
