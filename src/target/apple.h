#pragma once

#include "target/target.h"

namespace tegula {

/// "metal", for the M1 and later, or with `has_tensors` "metal4", for the M5 and later.
Target apple_target(bool has_tensors);

/// Whether the registers of a matmul2d unit hold this operand transposed.
bool is_transposed(const MatrixUnit::Operand& operand);

}  // namespace tegula
