#pragma once

#include <cstdint>
#include <optional>

#include "support/integers.h"

namespace tegula {

/// Says where in shared memory each element of a tile lies. The tile is seen as rows (all axes but the last) by
/// columns.
///
/// The columns are cut into panels, stored one after another, each row-major. In a swizzled tile a panel's row is
/// `swizzle_bytes` long, and its 16-byte chunks are permuted by XOR with the index of the 128-byte line. Then eight
/// rows of one chunk column fall in different banks. It is the order that TMA writes and wgmma reads.
struct Placement {
  static constexpr int kChunkBytes = 16;
  static constexpr int kLineBytes = 128;
  static constexpr int kSwizzleRows = 8;  ///< The pattern repeats after this many rows.

  int swizzle_bytes = 0;  ///< 32, 64 or 128; 0 is plain row-major order.
  int padding_bytes = 0;  ///< Unused, after each row of a tile that is not swizzled.
  int line_shift = 0;  ///< The XOR drops this many low bits of the line's index. Only plain accesses can follow that.

  /// The widest swizzle whose panels divide `row_bytes` evenly, or row-major order if there is none.
  static Placement widest(int64_t rows, int64_t row_bytes);

  int64_t panel_columns(int64_t columns, int element_bytes) const {
    return swizzle_bytes ? swizzle_bytes / element_bytes : columns;
  }
  /// How many neighbouring rows of a swizzled tile have their chunks in the same order.
  int rows_alike() const { return kLineBytes / swizzle_bytes << line_shift; }
  /// The alignment that the tile's address needs.
  int alignment() const { return swizzle_bytes ? swizzle_bytes * kSwizzleRows : kLineBytes; }
  /// In elements.
  int64_t offset(int64_t row, int64_t column, int64_t rows, int64_t columns, int element_bytes) const;

  bool operator==(const Placement&) const = default;
};

}  // namespace tegula
