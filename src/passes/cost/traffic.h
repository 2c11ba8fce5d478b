// What a warp's accesses to memory cost, found by evaluating their offsets at typical values.
#pragma once

#include <span>
#include <unordered_map>

#include "analysis/evaluate.h"
#include "passes/shared/context.h"

namespace tegula {

/// Gives a value to whatever an index depends on besides the variables being sampled. The values keep the alignment
/// that is known and have no more, and indices read from memory are far apart.
class Sampler {
 public:
  Sampler(const Launch& launch, const Context& context);

  /// `expr` in terms of `kept` alone. Dynamic sizes are taken to be multiples of `multiple`.
  Expr typical(const Expr& expr, const Exprs& kept, int64_t multiple = 1) const;
  /// The offset of an element, likewise.
  Expr typical_offset(const Element& element, const Exprs& kept) const;

 private:
  Facts facts_;
  Exprs sizes_;
  std::unordered_map<const ExprNode*, Expr> bindings_;
};

constexpr int64_t kSectorBytes = 32;

/// The sectors of global memory that one instruction touches, if each lane moves `bytes` from one of these addresses.
int64_t sectors_touched(std::span<const int64_t> addresses, int64_t bytes);
/// The same for the lines of the cache.
int64_t lines_touched(std::span<const int64_t> addresses, int64_t bytes);
/// How many passes shared memory makes for such an instruction: one, unless lanes want different words of a bank.
int64_t bank_passes(std::span<const int64_t> addresses, int64_t bytes, int64_t banks = Target::Banks().count);

}  // namespace tegula
