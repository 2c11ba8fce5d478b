// Tile operations that compute: products, reductions and scans.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// The region of an operand that is a matrix.
Region matrix_of(Builder& builder, const Operand& operand, std::string_view operation);
/// `options` with these regions, whose types and shapes are still to be checked.
Gemm with_matrices(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
                   std::string_view operation);
void check_shapes(const Gemm& gemm, const SourceLocation& where);

/// `options` has every field but the regions. With a `pattern`, `a` is sparse.
void gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
          const std::optional<Operand>& pattern = {});
/// `options` has every field but the buffers. A negative axis counts from the end, as in `scan`.
void reduce(Builder& builder, const Operand& from, const Operand& to, Reduce options);
void scan(Builder& builder, const Operand& from, const Operand& to, int axis, Combiner combiner, bool reverse);
/// Whether any element of the region is true, or with `all` every one. Each thread reads all of them.
Expr test_elements(Builder& builder, const Operand& operand, bool all);

}  // namespace tegula::builder
