// The language's rules for scalars: promotion, conversion, operators and mathematical functions.
#pragma once

#include <string_view>

#include "analysis/packed.h"
#include "ir/expr.h"
#include "support/error.h"

namespace tegula::builder {

/// The type that two operands are converted to when they meet.
DType promoted(DType a, DType b);
/// `value` rounded or wrapped to `type`, as a value of `carrier(type)`.
Expr convert(const Expr& value, DType type);
/// Whether `value` is other than zero, as a Bool.
Expr truth(const Expr& value);
/// An integer as an Int32, or as an Int64 if that could lose values. `role` names it in the error for other types.
Expr as_index(const Expr& value, std::string_view role, const SourceLocation& where);

Expr apply_unary(Op op, const Expr& value, const SourceLocation& where);
Expr apply_binary(Op op, const Expr& left, const Expr& right, const SourceLocation& where);
/// Lazy, with the two sides promoted.
Expr choose(const Expr& condition, const Expr& then, const Expr& otherwise, const SourceLocation& where);
Expr same_bits(const Expr& value, DType type, const SourceLocation& where);
/// The function that the language calls `T.<name>`.
Expr apply_function(std::string_view name, Exprs operands, const SourceLocation& where);

enum class Limit : uint8_t { Lowest, Highest, Infinity };
Expr limit_of(DType type, Limit limit, const SourceLocation& where);

}  // namespace tegula::builder
