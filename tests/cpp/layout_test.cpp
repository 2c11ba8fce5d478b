// Holds the layout algebra against plain enumeration.
#include "layout/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "analysis/address.h"
#include "analysis/evaluate.h"
#include "layout/placement.h"
#include "seeded.h"
#include "target/target.h"

namespace tegula {
namespace {

int64_t span(const Digits& digits) {
  int64_t product = 1;
  for (const Digit& digit : digits) product *= digit.extent;
  return product;
}

void add_coordinates(const Digits& digits, int64_t number, Shape& coordinates) {
  for (const Digit& digit : digits) {
    if (digit.axis != Digit::kReplica) coordinates[digit.axis] += number % digit.extent * digit.stride;
    number /= digit.extent;
  }
}

ElementTable enumerate(const Shape& shape, const Digits& thread, const Digits& slot) {
  ElementTable table;
  for (int64_t place = 0; place < span(thread) * span(slot); ++place) {
    Shape coordinates(shape.size());
    add_coordinates(thread, place / span(slot), coordinates);
    add_coordinates(slot, place % span(slot), coordinates);
    int64_t element = 0;
    for (size_t axis = 0; axis < shape.size() && element != kHole; ++axis) {
      element = coordinates[axis] < shape[axis] ? element * shape[axis] + coordinates[axis] : kHole;
    }
    table.push_back(static_cast<int32_t>(element));
  }
  return table;
}

/// Each (thread of the block, slot, element) that a table holds.
std::set<Shape> holdings(const ElementTable& table, int64_t slots, int first_thread) {
  std::set<Shape> held;
  for (int64_t place = 0; place < std::ssize(table); ++place) {
    if (table[place] != kHole) held.insert({first_thread + place / slots, place % slots, table[place]});
  }
  return held;
}

std::set<Shape> holdings(const Layout& layout) {
  return holdings(layout.table(), layout.slots(), layout.first_thread());
}

bool holds_each_once(ElementTable table, int64_t elements) {
  std::erase(table, kHole);
  std::ranges::sort(table);
  ElementTable all(elements);
  std::iota(all.begin(), all.end(), 0);
  return table == all;
}

template <class Items>
void shuffle(Items& items, Seeded& random) {
  for (int64_t at = std::ssize(items) - 1; at > 0; --at) std::swap(items[at], items[random.between(0, at)]);
}

/// Digits that cover a shape exactly, some of them copies, dealt at random to threads and slots.
struct Dealt {
  Shape shape;
  Digits thread, slot;
  bool has_copies;

  explicit Dealt(Seeded& random) : shape(random.between(1, 3), 1), has_copies(random.one_in(3)) {
    for (int64_t count = random.between(1, 5); count > 0; --count) {
      const int axis = static_cast<int>(random.between(0, std::ssize(shape) - 1));
      const int64_t extent = random.pick({1, 2, 2, 3, 4, 5});
      (random.one_in(2) ? thread : slot).push_back({extent, axis, shape[axis]});
      shape[axis] *= extent;
    }
    if (has_copies) thread.push_back({random.between(2, 3)});
    shuffle(thread, random);
    shuffle(slot, random);
  }

  Shape corner(Seeded& random) const {
    Shape smaller = shape;
    for (int64_t& extent : smaller) extent = random.between(1, extent);
    return smaller;
  }
};

TEST(Layout, FitRecoversTheDigitsOfATable) {
  for (int seed = 0; seed < seed_count(500); ++seed) {
    Seeded random(seed);
    const Dealt dealt(random);
    const Layout layout(dealt.shape, dealt.thread, dealt.slot, 32);
    SCOPED_TRACE(to_string(layout));
    ASSERT_EQ(layout.table(), enumerate(dealt.shape, dealt.thread, dealt.slot));
    ASSERT_EQ(layout.is_replicated(), dealt.has_copies);
    const Layout fitted = Layout::fit(dealt.shape, static_cast<int>(layout.slots()), layout.table(), 32);
    ASSERT_TRUE(fitted.has_digits());
    ASSERT_TRUE(fitted == layout) << to_string(fitted);
  }
}

TEST(Layout, CroppingAndFittingKeepEveryOwner) {
  for (int seed = 0; seed < seed_count(500); ++seed) {
    Seeded random(seed);
    const Dealt dealt(random);
    const Shape corner = dealt.corner(random);
    const Layout layout(dealt.shape, dealt.thread, dealt.slot, 4);
    const int slots = static_cast<int>(layout.slots());
    SCOPED_TRACE(to_string(layout));
    ElementTable whole = layout.table();
    ElementTable kept = enumerate(corner, dealt.thread, dealt.slot);
    ASSERT_EQ(layout.cropped(corner).table(), kept);
    ASSERT_EQ(holdings(Layout::fit(corner, slots, kept, 4)), holdings(kept, slots, 4));

    // The same two places are swapped in both tables, after which digits seldom fit.
    const int64_t first = random.between(0, std::ssize(whole) - 1);
    const int64_t second = random.between(0, std::ssize(whole) - 1);
    std::swap(whole[first], whole[second]);
    std::swap(kept[first], kept[second]);
    const Layout irregular = Layout::fit(dealt.shape, slots, whole, 4);
    ASSERT_EQ(irregular.table(), whole);
    ASSERT_EQ(irregular.is_replicated(), dealt.has_copies);
    ASSERT_EQ(holdings(irregular.cropped(corner)), holdings(kept, slots, 4));
  }
}

TEST(Layout, FitDigitsGivesTheValuesOrDeclines) {
  constexpr int64_t kUnknown = -1000;
  for (int seed = 0; seed < seed_count(1000); ++seed) {
    Seeded random(seed);
    Digits digits;
    for (int64_t count = random.between(1, 4); count > 0; --count) {
      digits.push_back({random.between(2, 4), 0, random.between(-3, 12)});
    }
    const auto value_at = [](const Digits& from, int64_t position) {
      Shape sum{7};
      add_coordinates(from, position, sum);
      return sum[0];
    };
    std::vector<int64_t> values(random.between(1, span(digits)));
    for (int64_t position = 0; position < std::ssize(values); ++position) values[position] = value_at(digits, position);
    ASSERT_TRUE(fit_digits(values)) << "seed " << seed;

    for (int64_t count = random.between(0, 2); count > 0 && values.size() > 1; --count) {
      values[random.between(1, std::ssize(values) - 1)] = random.pick({kUnknown, random.between(0, 20)});
    }
    const auto fitted = fit_digits(values, kUnknown);
    for (int64_t position = 0; fitted && position < std::ssize(values); ++position) {
      ASSERT_TRUE(values[position] == kUnknown || values[position] == value_at(*fitted, position)) << "seed " << seed;
    }
  }
}

TEST(Layout, CoalescedHoldsEachElementOnceInWholeVectors) {
  for (int seed = 0; seed < seed_count(300); ++seed) {
    Seeded random(seed);
    const int64_t vector = random.pick({1, 2, 4, 8});
    const int threads = random.pick({1, 7, 32, 96, 128, 160, 256});
    Shape shape(random.between(1, 3));
    for (int64_t& extent : shape) extent = random.pick({1, 2, 3, 5, 8, 13, 24});
    shape.back() *= vector;
    const Layout layout = Layout::coalesced(shape, threads, vector);
    SCOPED_TRACE(to_string(layout));
    const ElementTable& table = layout.table();
    ASSERT_LE(layout.threads(), threads);
    ASSERT_TRUE(holds_each_once(table, volume(shape)));
    for (int64_t place = 0; place < std::ssize(table); ++place) {
      const int32_t start = table[place - place % vector];
      ASSERT_EQ(table[place], start == kHole ? kHole : start / vector * vector + place % vector);
    }
  }
}

TEST(Layout, ReplicatedGivesEveryThreadTheWholeTile) {
  const Layout layout = Layout::replicated({2, 1, 3}, 2);
  EXPECT_EQ(layout.table(), (ElementTable{0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 5}));
  EXPECT_TRUE(layout.is_everywhere());
  EXPECT_FALSE(Layout::coalesced({2, 1, 3}, 2, 1).is_everywhere());
}

TEST(Placement, IsABijectionThatTheEmittedOffsetFollows) {
  for (int seed = 0; seed < seed_count(100); ++seed) {
    Seeded random(seed);
    const DType type = random.pick({DType::Int8, DType::Float16, DType::Float32, DType::Float64});
    const int bytes = bytes_of(type);
    const int64_t rows = random.pick({3, 8, 16, 24});
    const int64_t columns = random.pick({16, 32, 64, 96, 128, 192, 384}) / bytes;
    const Placement placement = Placement::widest(rows, columns * bytes);
    ElementTable offsets;
    for (int64_t at = 0; at < rows * columns; ++at) {
      offsets.push_back(static_cast<int32_t>(placement.offset(at / columns, at % columns, rows, columns, bytes)));
    }
    ASSERT_TRUE(holds_each_once(offsets, rows * columns)) << "seed " << seed;

    const Buffer tile = make_buffer(
        {.name = "tile", .type = type, .scope = Scope::Shared, .shape = {rows, columns}, .placement = placement});
    const Exprs axes{Var("row"), Var("column")};
    ASSERT_EQ(evaluate(offset_of({tile, axes}), all_points(axes, {rows, columns}), offsets.size()),
              Shape(offsets.begin(), offsets.end()));

    // Eight rows of one column fall in eight different groups of banks.
    std::set<int64_t> groups;
    const int64_t column = random.between(0, columns - 1);
    for (int64_t row = 0; row < Placement::kSwizzleRows && placement.swizzle_bytes != 0; ++row) {
      const int64_t byte = int64_t{offsets[row * columns + column]} * bytes;
      ASSERT_TRUE(groups.insert(byte % Placement::kLineBytes / Placement::kChunkBytes).second) << "seed " << seed;
    }
  }
}

TEST(MatrixUnit, LanesCoverEachOperandExactlyOnce) {
  for (const char* name : {"cuda:sm_80", "cuda:sm_89", "cuda:sm_90a"}) {
    const Target target = Target::named(name);
    ASSERT_FALSE(target.units.empty());
    for (const MatrixUnit* unit : target.units) {
      const auto check = [&](const std::optional<MatrixUnit::Lanes>& lanes, const Shape& shape) {
        if (!lanes) return;
        const ElementTable table = enumerate(shape, lanes->thread, lanes->slot);
        EXPECT_EQ(span(lanes->thread), unit->threads) << unit->name;
        EXPECT_EQ(table.size(), volume(shape)) << unit->name;
        EXPECT_TRUE(holds_each_once(table, volume(shape))) << unit->name;
      };
      check(unit->a.registers, {unit->m, unit->k});
      check(unit->b.registers, {unit->k, unit->n});
      check(unit->c, {unit->m, unit->n});
    }
  }
}

}  // namespace
}  // namespace tegula
