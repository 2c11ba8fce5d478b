// Matrices in tensor memory, which has 128 lanes of 32-bit cells.
//
// A matrix lies in bands of 128 rows, one in each lane, if its rows are a multiple of that. Otherwise a band has 64
// rows, 16 in each quarter of the lanes. A row is packed along the columns. Bands, and then leading axes, follow each
// other along the columns too.
#pragma once

#include "ir/visit.h"
#include "passes/shared/context.h"

namespace tegula {

/// The threads that reach all lanes between them, a warp to each quarter,
constexpr int kTensorGroup = 128;
/// and the rows that they move at a time.
constexpr int64_t kTensorRows = 64;

inline int band_rows(int64_t rows) { return rows % (2 * kTensorRows) == 0 ? 2 * kTensorRows : kTensorRows; }
/// The columns that a thread's registers step by: four lanes hold them side by side.
int64_t tensor_step(DType type);

/// The columns of tensor memory that a buffer takes there.
int64_t tensor_columns(const Shape& shape, DType type);
inline int64_t tensor_columns(const Buffer& buffer) { return tensor_columns(constant_shape(buffer), buffer->type); }
/// The buffers of `body` that are in tensor memory, and the fragments that its GEMMs will keep there.
BufferSet tensor_residents(const Stmt& body);
int64_t tensor_columns(const Stmt& body);
/// The placed element for the cell that holds `element`.
Element tensor_cell(const Element& element);

/// The layout in which a grid of groups moves a matrix between registers and tensor memory. If the columns do not
/// divide among `groups_n`, the first groups hold them all. Slots run through 16 rows of a warp's columns first.
Layout tensor_layout(const Shape& shape, DType type, int groups_m, int groups_n, int first_thread);

/// The same for bands of 128 rows, in which each thread holds whole rows of its columns.
Layout tensor_row_layout(const Shape& shape, DType type, int groups, int first_thread);

/// The rows of a matrix whose scales one TensorSpread moves, and the columns that those take.
constexpr int kScaledRows = 128;
constexpr int kScaleColumns = 4;

/// Whether two blocks share this product or its arrival.
bool is_paired(const Stmt& stmt);
/// Whether nothing but tensor memory can stand in for the statement's buffers.
bool needs_tensor_memory(const Stmt& stmt);

inline bool is_tensor_gemm(const Stmt& stmt) {
  return stmt.is<Gemm>() && stmt.as<Gemm>()->unit && stmt.as<Gemm>()->unit->in_tensor_memory;
}

}  // namespace tegula
