#include "analysis/slices.h"

#include <cstdlib>

#include "analysis/facts.h"
#include "analysis/liveness.h"

namespace tegula {

bool moves_on(const Region& region, const For& loop) {
  for (size_t axis = 0; axis < region.starts.size(); ++axis) {
    const Expr& start = region.starts[axis];
    const auto step = Facts().simplify(substitute(start, {{loop.variable, loop.variable + 1}}) - start).constant();
    if (step && std::abs(*step) >= region.extents[axis] && !uses_definitions_of(start, loop.body)) return true;
  }
  return false;
}

}  // namespace tegula
