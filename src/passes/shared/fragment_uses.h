#pragma once

#include "analysis/ownership.h"

namespace tegula {

struct FragmentUse {
  enum class Kind : uint8_t { Read, Write, Update };

  Kind kind;
  FragmentAccess access;

  const Buffer& fragment() const { return root(access.element.buffer); }
};

/// Those of `loops` that have a constant extent, and with an extent of 0 the others that are to be unrolled.
std::vector<Counter> counters_of(const Stmts& loops);

/// Replaces each element of a fragment in `body` that is not yet placed. `axes` are those of the Parallel that `body`
/// belongs to, and `counters` the serial loops around it.
Stmt map_fragment_uses(const Stmt& body, const std::vector<Var>& axes, const std::vector<Counter>& counters,
                       const std::function<Element(const FragmentUse&)>& change);

}  // namespace tegula
