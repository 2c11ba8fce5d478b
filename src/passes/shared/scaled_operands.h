// The factors of a block-scaled GEMM: where each lies, and how they reach a unit that takes them.
#pragma once

#include "passes/shared/gemm_layouts.h"

namespace tegula {

/// The Float32 by which element `k` of an operand's `line` is multiplied.
Expr scale_at(const Gemm::Scales& scales, const Expr& line, const Expr& k);
/// Its byte, as a UInt32.
Expr scale_code(const Gemm::Scales& scales, const Expr& line, const Expr& k);

/// Loops that put the factors in the registers from which `gemm`'s unit takes them. `gemm` then names those.
Stmt fetch_scales(Gemm& gemm, const Site& site, const SourceLocation& where);

/// A loop that copies an operand into a new shared tile whose rows run along K, which `gemm` then names.
Stmt stage_along_k(Gemm& gemm, Role role, DType type, const SourceLocation& where);

}  // namespace tegula
