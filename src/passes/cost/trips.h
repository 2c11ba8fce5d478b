// How often a statement runs, for weighing one cost against another.
#pragma once

#include <algorithm>

#include "ir/stmt.h"

namespace tegula {

/// The guess for a loop whose extent is known only at run time.
constexpr int64_t kUnknownTrips = 16;

/// The rounds of a For or a While, for one block of the user's.
inline int64_t trips(const Stmt& loop) {
  const auto* counted = loop.as<For>();
  if (counted && counted->kind == For::Kind::Blocks) return 1;
  return std::max<int64_t>(counted ? counted->extent.constant().value_or(kUnknownTrips) : kUnknownTrips, 0);
}

/// The runs of a statement that stands in these loops. It stops growing long before it could overflow.
inline int64_t trips(const Stmts& loops) {
  constexpr int64_t kMost = int64_t{1} << 24;
  int64_t product = 1;
  for (const Stmt& loop : loops) product = std::min(product * std::min(trips(loop), kMost), kMost);
  return product;
}

}  // namespace tegula
