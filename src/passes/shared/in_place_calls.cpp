#include "passes/shared/in_place_calls.h"

#include <set>

namespace tegula {
namespace {

/// How far each axis of a loop moves each index of an access; empty where that varies.
using IndexSteps = std::vector<std::optional<int64_t>>;

std::set<IndexSteps> steps_through(const Parallel& loop, const Buffer& tensor) {
  std::set<IndexSteps> found;
  Substitution named;
  walk(loop.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      if (root(access.buffer) != root(tensor)) continue;
      IndexSteps steps;
      for (const Expr& index : substitute(access.starts, named)) {
        for (size_t axis = 0; axis < loop.axes.size(); ++axis) {
          const Expr next = substitute(index, {{loop.axes[axis], loop.axes[axis] + 1}});
          if (!loop.extents[axis].is(1)) steps.push_back(Facts().simplify(next - index).constant());
        }
      }
      found.insert(std::move(steps));
    }
    const auto* let = stmt.as<Let>();
    if (const Expr value = let ? substitute(let->value, named) : Expr(); value && value->size < kLargestChecked)
      named.emplace_back(let->variable, value);
  });
  return found;
}

}  // namespace

BufferSet overwritten_inputs(const Effects& effects, const Context& context) {
  BufferSet inputs;
  for (const Buffer& written : effects.writes) {
    if (written->scope == Scope::Global) inputs.merge(passed_alike(written, context.program, context.clashes));
  }
  return inputs;
}

bool take_same_steps(const Parallel& one, const Buffer& its_tensor, const Parallel& other,
                     const Buffer& others_tensor) {
  return steps_through(one, its_tensor) == steps_through(other, others_tensor);
}

}  // namespace tegula
