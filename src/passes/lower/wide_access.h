// Which one instruction can make an access for several consecutive iterations of a thread's loop.
#pragma once

#include "analysis/facts.h"
#include "target/target.h"

namespace tegula {

/// An element as a function of the loop's variable.
struct Sweep {
  Element element;
  Var variable;
  int64_t extent;

  Element at(const Expr& iteration) const;
};

struct WideAccess {
  CopyInstruction instruction;
  int64_t iterations;  ///< That one instruction serves, starting at a multiple of this.
  int64_t elements;    ///< That it moves for a thread: fewer, where iterations share them.

  Var group;                ///< Counts instructions; the next two are in terms of it.
  Expr offset;              ///< The placed index that this thread gives to the instruction.
  Expr inside;              ///< Whether all the elements are inside their tensor.
  bool all_or_none = true;  ///< If `inside` is false, then none is.

  Var member;     ///< Counts the iterations of one instruction.
  Expr position;  ///< Which of the elements that iteration touches.

  /// `expr`, which is in terms of `group`, for the instruction that starts at this iteration.
  Expr at(const Expr& expr, const Expr& iteration) const { return substitute(expr, {{group, iteration / iterations}}); }
};

/// The widest vector of at most `most` iterations. A store must touch a different element in each.
std::optional<WideAccess> as_vector(const Sweep& sweep, int64_t most, bool stores, const Facts& facts);
/// One access to the consecutive elements of just so many iterations, even if that is one.
std::optional<WideAccess> as_run(const Sweep& sweep, int64_t iterations, const Facts& facts);
/// The largest matrix load or store that the target has, for a shared element that also depends on `lane`.
std::optional<WideAccess> as_matrices(const Sweep& sweep, const Var& lane, bool stores, const Facts& facts,
                                      const Target& target);

}  // namespace tegula
