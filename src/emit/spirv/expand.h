// What SPIR-V lacks, or leaves too vague, spelled with what it has.
#pragma once

#include "ir/expr.h"
#include "support/error.h"

namespace tegula::spirv {

/// An expression equal to `expr`, whose operands are variables or constants, in simpler operations. Null if `expr` is
/// an instruction as it stands. In SPIR-V a narrow float other than Float16 is the integer of its code.
Expr expand_types(const Expr& expr);
/// Likewise, for a call on Float32, Float64 or integers. Throws UnsupportedError if there is no way to compute it.
Expr expand_function(const Expr& expr, const SourceLocation& where);
/// A Float32 quotient or square root, refined from the hardware's approximation; null for anything else.
Expr refine(const Expr& expr);

DType unsigned_of(int bits);
/// A value's bits in an unsigned type of at least 8 bits, and the value that has the low bits of an integer.
Expr to_bits(const Expr& value);
Expr from_bits(DType type, const Expr& bits);

// Numbers take the type of the expression that they meet.
inline Expr like(const Expr& x, double value) { return number(value, x->type); }
inline Expr shift_left(const Expr& x, const Expr& by) { return binary(Op::ShiftLeft, x, cast(x->type, by)); }
inline Expr shift_right(const Expr& x, const Expr& by) { return binary(Op::ShiftRight, x, cast(x->type, by)); }
inline Expr masked(const Expr& x, int64_t mask) { return binary(Op::BitAnd, x, integer(mask, x->type)); }
inline Expr joined(const Expr& a, const Expr& b) { return binary(Op::BitOr, a, b); }
inline Expr negated(const Expr& x) { return unary(Op::Negate, x); }
inline Expr apply(Function function, const Expr& x) { return call(function, {x}); }

}  // namespace tegula::spirv
