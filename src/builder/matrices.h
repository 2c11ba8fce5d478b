// Matrix operations written by hand. The facts of an array of tiles are inferred from its uses, which must agree.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// One tile of an array, and what the operation says of the array. An extent of 0 says nothing.
struct TileUse {
  Operand array;
  Expr index;
  std::optional<MatrixTiles::Role> role;
  int m = 0, n = 0, k = 0;
  int rows = 0, columns = 0;
  std::optional<bool> column_major;
};

Buffer allocate_tiles(Builder& builder, const std::string& name, DType type, const Exprs& shape,
                      std::optional<MatrixTiles::Role> role);
void fill_tile(Builder& builder, const TileUse& tile, const Expr& value);
/// Loads the tile from the memory that starts at `point`, or stores it there.
void move_tile(Builder& builder, TileUse tile, const Operand& point, const Expr& stride, bool column_major,
               bool stores);
/// d = a @ b + c.
void multiply_tiles(Builder& builder, TileUse d, TileUse a, TileUse b, TileUse c);

}  // namespace tegula::builder
