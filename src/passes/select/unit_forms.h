// A target may list one instruction in several forms, which deal its operands out to the lanes differently.
#pragma once

#include <functional>

#include "analysis/effects.h"
#include "target/target.h"

namespace tegula {

/// What is written by the tile operations that `starts` picks, and by those that read any fragment so written.
BufferSet written_from(const Stmt& body, const std::function<bool(const Stmt&, const Effects&)>& starts);

/// The forms of `gemm.unit` that suit the GEMM better, best first. `body` is its launch's.
///
/// The best takes another GEMM's sums as its left operand where they are. After that come those whose lanes hold the
/// longest runs along the operands' rows in memory, which vector loads can then fill.
std::vector<const MatrixUnit*> better_forms(const Gemm& gemm, const Stmt& body, const Target& target);

}  // namespace tegula
