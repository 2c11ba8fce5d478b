// What the passes for units with opaque layouts have in common.
#pragma once

#include "passes/shared/gemm_layouts.h"

namespace tegula {

inline bool is_opaque(const Gemm* gemm) { return gemm != nullptr && gemm->unit != nullptr && gemm->unit->opaque; }

/// The elements from one row of a shared buffer that is not swizzled to the next.
int64_t row_pitch(const Buffer& buffer);
/// Whether the unit can be proved able to reach a tile at `start` whose lines of `line` elements are `stride` apart.
bool is_aligned(const MatrixUnit& unit, const Element& start, int line, const Expr& stride, const Facts& facts);
/// Shared memory with a tile for each warp of the block, which only that warp touches, between barriers of its own.
Buffer make_warp_tiles(const Buffer& array, const Launch& launch);

/// Whether `operand`, a member of `gemm`, is a fragment that reaches an opaque unit without leaving its threads.
bool stays_in_registers(const Gemm& gemm, const Region& operand);
/// Copies a thread's `own` elements of one tile, between a fragment and an array of tiles. Both indices count tiles.
Stmt copy_own_elements(const Element& to, const Element& from, int64_t own, const SourceLocation& where);

/// An array for the tiles of an operand that one group needs at one step of K.
Buffer operand_tiles(const Gemm& gemm, Role role);
/// Allocates that array and fills it.
Stmt load_operand_tiles(const Gemm& gemm, Role role, const Buffer& tiles, const Expr& group, const Expr& step,
                        const SourceLocation& where);
/// Sets every tile of an opaque accumulator, or of an array of tiles.
Stmt fill_tiles(const Buffer& array, const Expr& value, const SourceLocation& where);
/// The Local array of tiles that an opaque accumulator finally is.
Buffer as_warp_array(const Buffer& sums);

}  // namespace tegula
