// Which element of a matrix each lane of an Apple GPU holds, as observed by the projects that run on them. On purpose
// this shares nothing with the compiler's own tables.
#ifndef TEGULA_SIMULATOR_APPLE_LANES
#define TEGULA_SIMULATOR_APPLE_LANES

namespace tegula::simulator {

struct Cell {
  int row, column;
};

/// simdgroup_matrix, 8 x 8.
constexpr Cell simdgroup_cell(int lane, int index) {
  return {(lane >> 2 & 4) | (lane >> 1 & 3), (lane >> 1 & 4) + (lane & 1) * 2 + index};
}

/// A cooperative tensor that is stored with this many columns, on the M5: 16 x 16 parts in row-major order.
constexpr Cell m5_tensor_cell(int lane, int index, int columns) {
  const int part = index / 8, across = columns / 16;
  return {part / across * 16 + simdgroup_cell(lane, 0).row + (index & 4) * 2,
          part % across * 16 + (lane & 8) + (lane & 1) * 4 + (index & 3)};
}

/// The same on the M4: simdgroup matrices in row-major order.
constexpr Cell m4_tensor_cell(int lane, int index, int columns) {
  const int part = index / 2, across = columns / 8;
  const Cell own = simdgroup_cell(lane, index % 2);
  return {part / across * 8 + own.row, part % across * 8 + own.column};
}

}  // namespace tegula::simulator

#endif
