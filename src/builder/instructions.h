// PTX's matrix instructions written by hand. Their operands are in local arrays, as PTX spreads them over a warp.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// mma.sync.m{m}n8k{k}.row.col, on the registers from each point on. An array may have another type than the
/// instruction takes, which then reads its bits.
void multiply_registers(Builder& builder, int m, int k, const Operand& a, DType a_type, const Operand& b, DType b_type,
                        const Operand& c, DType c_type);
/// ldmatrix, or stmatrix, of `count` matrices.
void move_matrix_rows(Builder& builder, const Operand& row, const Operand& registers, int count, bool transposed,
                      bool stores);

}  // namespace tegula::builder
