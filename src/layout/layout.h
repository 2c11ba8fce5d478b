#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/integers.h"

namespace tegula {

/// One mixed-radix digit of a thread or slot number: its value times `stride` is added to the coordinate on `axis`.
struct Digit {
  static constexpr int kReplica = -1;  ///< As `axis`: the digit moves no coordinate, so its values hold copies.

  int64_t extent = 1;
  int axis = kReplica;
  int64_t stride = 0;

  bool operator==(const Digit&) const = default;
};

/// Digits run fastest first.
using Digits = std::vector<Digit>;
/// How many numbers the digits count.
int64_t span_of(const Digits& digits);

/// The row-major index of an element for each (thread, slot), at `thread * slots + slot`; kHole where there is none.
using ElementTable = std::vector<int32_t>;
constexpr int32_t kHole = -1;

/// Says which element of a tile, or which iteration of a loop, each slot of each thread holds.
///
/// In the accumulator of mma.sync, lane l holds rows l / 4 and l / 4 + 8 of columns 2 (l % 4) and 2 (l % 4) + 1:
///
///   thread = {{4, column, 2}, {8, row, 1}}     slot = {{2, column, 1}, {2, row, 8}}
///
/// The digits may span a box larger than the tile; what falls outside is a hole. Layouts are never composed or
/// inverted symbolically: they are enumerated, and `fit` finds the digits of the result. One that has none stays a
/// table.
class Layout {
 public:
  /// Digits are put in a canonical form, so equal layouts compare equal.
  Layout(Shape shape, const Digits& thread, const Digits& slot, int first_thread = 0);
  /// The layout with this table, as digits if any fit.
  static Layout fit(Shape shape, int slots, ElementTable table, int first_thread = 0);
  /// Neighbouring threads hold neighbouring runs of `vector` elements, which must divide the last extent.
  static Layout coalesced(const Shape& shape, int threads, int64_t vector);
  /// Every thread holds every element, in row-major order.
  static Layout replicated(const Shape& shape, int threads);

  const Shape& shape() const { return shape_; }
  /// Threads first_thread() to first_thread() + threads() - 1 take part; tables and digits count from the first.
  int first_thread() const { return first_thread_; }
  int threads() const { return threads_; }
  int64_t slots() const { return slots_; }
  bool has_digits() const { return has_digits_; }
  const Digits& thread_digits() const { return thread_; }
  const Digits& slot_digits() const { return slot_; }

  /// Enumerated on first use, and shared between copies.
  const ElementTable& table() const;
  /// Whether some element is in more than one place.
  bool is_replicated() const;
  /// Whether this is `replicated(shape(), threads())`, wherever it starts.
  bool is_everywhere() const;

  Layout starting_at(int first_thread) const;
  /// The same owners for the corner of the tile that has this smaller shape.
  Layout cropped(const Shape& shape) const;

  bool operator==(const Layout& other) const;

 private:
  Layout() = default;

  Shape shape_;
  Digits thread_;
  Digits slot_;
  int first_thread_ = 0;
  int threads_ = 1;
  int64_t slots_ = 1;
  bool has_digits_ = true;
  struct Enumeration;
  std::shared_ptr<Enumeration> enumeration_;
};

std::string to_string(const Layout& layout);

/// Digits, all on axis 0 or kReplica, whose sum at each position is `values[position] - values[0]`. Entries equal to
/// `unknown` match anything. The last digit may reach past the end.
std::optional<Digits> fit_digits(const std::vector<int64_t>& values, std::optional<int64_t> unknown = std::nullopt);

}  // namespace tegula
