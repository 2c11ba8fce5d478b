// Converts integers to floats by arithmetic where that is exact, since a GPU's conversion unit is much slower than its
// adders, and unpacking quantised weights is little else. From 1024 to 2047, float16 values are one apart, and their
// low bits count them. Each float type has such a range.
#include <bit>

#include "analysis/form.h"
#include "analysis/packed.h"
#include "ir/visit.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

constexpr int kExactInFloat = 1 << 24;

/// An integer as `count + least`, where `count` is an Int32 from 0 to `most`.
struct Counted {
  Expr count;
  int64_t least = 0;
  int64_t most = 0;
};

/// Bounds that hold even where `value` wraps. A flipped bit of a code, as in signed 4-bit types, keeps its width.
Interval sure_bounds(const Expr& value, const Facts& facts) {
  const Exprs& sides = value->operands;
  if (value->type == DType::Int32 && value->op == Op::BitXor && sides[1].constant() >= 0) {
    const Interval own = sure_bounds(sides[0], facts);
    if (own.least >= 0)
      return {0, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>((own.most | sides[1]->integer) + 1))) - 1};
  }
  if (value->type == DType::Int32 && value->op == Op::Subtract && sides[1].constant()) {
    const Interval own = sure_bounds(sides[0], facts) + Interval{-sides[1]->integer, -sides[1]->integer};
    if (own.least >= INT32_MIN && own.most <= INT32_MAX) return own;
  }
  const Interval all = range_of(value->type);
  return facts.cannot_wrap(value) ? intersection(facts.bounds(value), all) : all;
}

Counted as_count(Expr value, const Facts& facts) {
  while (value->op == Op::Cast && is_integer(value->operands[0]->type) && bits_of(value->operands[0]->type) <= 32) {
    const Interval inner = sure_bounds(value->operands[0], facts);
    if (inner.least < range_of(value->type).least || inner.most > range_of(value->type).most) break;
    value = value->operands[0];
  }
  const Interval range = sure_bounds(value, facts);
  const Counted all{.least = range.least, .most = range.most - range.least};
  if (value->type == DType::Int8 && range.least == INT8_MIN) {
    return {cast(DType::Int32, cast(DType::UInt8, value)) ^ -range.least, all.least, UINT8_MAX};
  }
  if (value->op == Op::Subtract && value->type == DType::Int32 && value->operands[1].is(-range.least))
    return {value->operands[0], all.least, all.most};
  return {cast(DType::Int32, value) - integer(range.least), all.least, all.most};
}

/// Null unless `type` has enough values that are one apart.
Expr by_counting(const Counted& integer, DType type) {
  const int fraction_bits = type == DType::Float32 ? 23 : type == DType::Float16 ? 10 : 7;
  const int64_t start = int64_t{1} << fraction_bits;
  if (integer.most >= start || integer.least <= -start || integer.least > start) return {};
  const int64_t bias = type == DType::Float16 ? 15 : 127;
  const Expr bits = binary(Op::BitOr, integer.count, (bias + fraction_bits) << fraction_bits);
  return reinterpret(type, type == DType::Float32 ? bits : cast(DType::UInt16, bits)) -
         real(static_cast<double>(start - integer.least), type);
}

/// A 32-bit integer with its low byte folded into the next bit where a Float32 could not hold it. A narrower float then
/// rounds it as it would the integer itself.
Expr with_sticky_bit(const Expr& value) {
  const Expr bits = cast(DType::UInt32, value);
  const Expr folded =
      binary(Op::BitAnd, binary(Op::BitOr, bits, binary(Op::BitAnd, bits, 255) + 255), integer(~255, DType::UInt32));
  const Expr fits = is_signed(value->type) ? bits + kExactInFloat < 2 * kExactInFloat : bits < kExactInFloat;
  return select(fits, value, cast(value->type, folded));
}

Expr cheapen(const Expr& node, const Facts& facts) {
  constexpr int64_t kLargestRepeated = 16;
  const DType type = node->type;
  if (node->op != Op::Cast || (type != DType::Float16 && type != DType::BFloat16 && type != DType::Float32))
    return node;
  const Expr& value = node->operands[0];
  if (!is_integer(value->type) || bits_of(value->type) > 32) return node;
  const Counted counted = as_count(value, facts);
  // Counting takes a step or two to isolate the bits, which pays only where the unit would convert a byte from memory.
  const bool is_byte = counted.most <= UINT8_MAX && facts.is_data(value);
  if (type == DType::Float32 && !is_byte) return node;
  if (Expr direct = by_counting(counted, type)) return direct;
  if (const Expr wide = is_byte ? by_counting(counted, DType::Float32) : Expr()) return cast(type, wide);
  // A printer would go through Float64, so as to round only once.
  if (type != DType::BFloat16 || bits_of(value->type) < 32) return node;
  const bool is_power = value->op == Op::ShiftLeft && value->operands[0].is(1);
  if (is_power || (counted.least >= -kExactInFloat && counted.least + counted.most <= kExactInFloat))
    return cast(type, cast(DType::Float32, value));
  return value->size <= kLargestRepeated ? cast(type, cast(DType::Float32, with_sticky_bit(value))) : node;
}

}  // namespace

Launch cheapen_casts(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), [&](const Stmt& stmt, const Facts& facts) {
    if (!stmt.is<Store, Let, Update>()) return stmt;
    const auto in_expr = [&](const Expr& expr) {
      return rewrite(context.target.computes_pairs ? rewrite(expr, float4_by_subnormals) : expr,
                     [&](const Expr& node) { return cheapen(node, facts); });
    };
    return map_fields(stmt, {.expr = in_expr});
  });
  return launch;
}

}  // namespace tegula
