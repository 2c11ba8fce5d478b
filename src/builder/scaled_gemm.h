// The rules of T.gemm_blockscaled.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// The factors of one operand, as the user gave them.
struct GivenScales {
  Operand codes;
  int64_t run = 0;
};

/// `options` has every field but the regions and the scales. See `Gemm::Scales` for `start` and `interleaved`.
void scaled_gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
                 const GivenScales& of_a, const GivenScales& of_b, const Expr& start, bool interleaved);

}  // namespace tegula::builder
