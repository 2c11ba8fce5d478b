// Vectors of a few scalars. The IR has only their lanes, so each is a list of values of one type.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// The bits of `lanes`, lowest first, as values of another type.
Exprs regroup_bits(const Exprs& lanes, DType type, const SourceLocation& where);

/// "add", "sub", "mul", "fma", "min", "max" or "abs" on each lane of vectors of one type and length. 16-bit floats go
/// two at a time.
Exprs apply_to_lanes(Builder& builder, std::string_view name, const std::vector<Exprs>& operands);

/// Reads `bits` bits along the last axis from the first element of `start`, as values of `type`, in one access where
/// the target has one. Unless `wanted`, nothing is read and they are zero.
Exprs load_run(Builder& builder, const Operand& start, int bits, DType type, const Expr& wanted);
/// The inverse of `load_run`: stores the bits of `lanes`.
void store_run(Builder& builder, const Operand& start, const Exprs& lanes, const Expr& wanted);

}  // namespace tegula::builder
