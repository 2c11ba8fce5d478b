// The simulator's lane layouts for Apple GPUs against observed values, and the compiler's against the simulator's.
#include "runtime/simulator/prelude/apple_lanes.h"

#include <gtest/gtest.h>

#include "target/apple.h"

namespace tegula {
namespace {

using simulator::Cell;
using Cells = std::vector<std::pair<int, int>>;

template <class Function>
Cells sample(size_t count, const Function& cell) {
  const Cells places{{0, 1}, {1, 0}, {2, 0}, {4, 0}, {8, 0}, {16, 0}, {13, 1}, {0, 2}, {0, 4}, {0, 8}, {31, 15}};
  Cells cells;
  for (size_t index = 0; index < count; ++index) {
    const Cell found = cell(places[index].first, places[index].second);
    cells.emplace_back(found.row, found.column);
  }
  return cells;
}

TEST(AppleLanes, TheSimulatorGivesTheObservedValues) {
  EXPECT_EQ(sample(7, simulator::simdgroup_cell), (Cells{{0, 1}, {0, 2}, {1, 0}, {2, 0}, {0, 4}, {4, 0}, {2, 7}}));
  EXPECT_EQ(sample(11, [](int lane, int index) { return simulator::m5_tensor_cell(lane, index, 32); }),
            (Cells{{0, 1}, {0, 4}, {1, 0}, {2, 0}, {0, 8}, {4, 0}, {2, 13}, {0, 2}, {8, 0}, {0, 16}, {15, 31}}));
  EXPECT_EQ(sample(11, [](int lane, int index) { return simulator::m4_tensor_cell(lane, index, 32); }),
            (Cells{{0, 1}, {0, 2}, {1, 0}, {2, 0}, {0, 4}, {4, 0}, {2, 7}, {0, 8}, {0, 16}, {8, 0}, {15, 31}}));
}

// A table with rows and columns permuted alike would still multiply correctly, so each slot is compared.
TEST(AppleLanes, TheCompilersTablesAreTheSimulators) {
  for (const MatrixUnit* unit : apple_target(true).units) {
    const auto expect_same = [&](const MatrixUnit::Lanes& lanes, int rows, int columns, bool transposed) {
      const Layout layout({rows, columns}, lanes.thread, lanes.slot);
      const int slots = rows * columns / 32;
      ASSERT_EQ(layout.table().size(), 32 * slots);
      for (int at = 0; at < 32 * slots; ++at) {
        const Cell cell = rows == 8 ? simulator::simdgroup_cell(at / slots, at % slots)
                                    : simulator::m5_tensor_cell(at / slots, at % slots, transposed ? rows : columns);
        ASSERT_EQ(layout.table()[at], transposed ? cell.column * columns + cell.row : cell.row * columns + cell.column);
      }
    };
    expect_same(unit->a.registers.value(), unit->m, unit->k, is_transposed(unit->a));
    expect_same(unit->b.registers.value(), unit->k, unit->n, is_transposed(unit->b));
    expect_same(unit->c, unit->m, unit->n, false);
  }
}

}  // namespace
}  // namespace tegula
