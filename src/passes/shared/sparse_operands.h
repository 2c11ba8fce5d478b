// The two ways to take the pattern of a sparse GEMM. Each changes the GEMM, and returns what must come before it.
#pragma once

#include "ir/stmt.h"

namespace tegula {

/// Writes the left operand out with its zeros, which makes the GEMM a dense one.
Stmt expand_sparse_operand(Gemm& gemm, const SourceLocation& where);
/// Brings the pattern into the registers in which the GEMM's sparse unit wants it.
Stmt fetch_pattern(Gemm& gemm, int first_thread, const SourceLocation& where);

}  // namespace tegula
