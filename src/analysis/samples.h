// Finds out, by trying, whether two rounds of some loops land on one element.
#pragma once

#include <map>
#include <vector>

#include "ir/expr.h"

namespace tegula {

/// The counter of a loop.
struct Runner {
  Expr variable;  ///< Null in a While.
  Expr extent;
};

/// Where a statement lands as the loops around it run.
struct Trail {
  std::vector<Runner> owners;  ///< Their values name a round.
  std::vector<Runner> inner;   ///< These run within one round.
  Exprs coordinates;
  Exprs tests;  ///< The statement runs where all hold. Those that read memory or use no counter are taken to.
};

/// The values to try for what is the same in all rounds, such as sizes.
using Sizes = std::map<Expr, int64_t, ExprOrder>;

/// Whether two different rounds are found to agree on all coordinates, in one trail or in two. Long loops are tried at
/// both ends. A size that is not given is large, so that rows of that length stay apart. Data that changes with a
/// counter repeats: to assume that it does not, make the counter a coordinate.
bool rounds_meet(const std::vector<Trail>& trails, Sizes sizes = {});

/// Whether `expr` takes `counter` through data: a load, a call or arithmetic on floats.
bool is_gathered_by(const Expr& expr, const Expr& counter);
/// Whether `expr` is a variable or data, and not arithmetic on integers.
bool is_unknown(const Expr& expr);

}  // namespace tegula
