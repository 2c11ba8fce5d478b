#include "layout/placement.h"

namespace tegula {

Placement Placement::widest(int64_t rows, int64_t row_bytes) {
  for (const int bytes : {128, 64, 32}) {
    if (rows % kSwizzleRows == 0 && row_bytes % bytes == 0) return {bytes};
  }
  return {};
}

int64_t Placement::offset(int64_t row, int64_t column, int64_t rows, int64_t columns, int element_bytes) const {
  const int64_t width = panel_columns(columns, element_bytes);
  const int64_t byte = ((column / width * rows + row) * width + column % width) * element_bytes;
  if (swizzle_bytes == 0) return (byte + row * padding_bytes) / element_bytes;
  return (byte ^ (row / rows_alike() % (swizzle_bytes / kChunkBytes) * kChunkBytes)) / element_bytes;
}

}  // namespace tegula
