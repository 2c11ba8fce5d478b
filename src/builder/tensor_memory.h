// Tensor memory as the user names it, and the products that tell their end through a phase barrier.
#pragma once

#include <string>
#include <vector>

#include "builder/buffers.h"
#include "builder/scaled_gemm.h"

namespace tegula::builder {

/// A shared buffer that a target with tensor memory keeps there.
Buffer allocate_in_tensor_memory(Builder& builder, const std::string& name, DType type, const Exprs& shape);
/// A GEMM that may run on. `options` has every field but the regions, and `scales` are none or those of `a` and `b`.
void start_product(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
                   const std::vector<GivenScales>& scales, const Expr& start);
/// Counts one arrival for the team, once the products that it has started are done; if `paired`, in both blocks.
void arrive_after_products(Builder& builder, const Operand& barrier, bool paired);

/// Puts each 128 words of scales in shared memory in the order that `spread_scales` takes.
void interleave_scales(Builder& builder, const Operand& words);
/// Starts to copy them to tensor memory, each 128 to four columns, from `column` on.
void spread_scales(Builder& builder, const Operand& words, const Operand& to, const Expr& column);

}  // namespace tegula::builder
