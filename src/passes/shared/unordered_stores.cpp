#include "passes/shared/unordered_stores.h"

#include <algorithm>

#include "analysis/liveness.h"
#include "analysis/slices.h"
#include "ir/traits.h"
#include "ir/visit.h"

namespace tegula {

std::optional<Region> stored_region(const Parallel& loop, const Element& to, const Facts& facts, const Launch& launch) {
  const Var &row = loop.axes[0], &column = loop.axes[1];
  Region region{to.buffer};
  Exprs steps;
  for (const Expr& index : to.indices) {
    region.starts.push_back(facts.simplify(substitute(index, {{row, 0}, {column, 0}})));
    const Expr step = facts.simplify(index - region.starts.back());
    if (index->reads_memory || uses(index, launch.thread) || uses_definitions_of(index, loop.body)) return std::nullopt;
    if (!step.is(0)) steps.push_back(step);
    region.extents.push_back(step.is(0) || steps.size() > 2 ? 1 : loop.extents[steps.size() - 1]->integer);
  }
  const bool plain = same(steps, {row, column}) && region.extents.back() > 1;
  return plain ? std::optional(region) : std::nullopt;
}

bool is_only_access(const Region& region, const Site& site, const std::vector<Access>& of_tensor) {
  const Buffer& tensor = root(region.buffer);
  const auto runs_apart = [](const Stmt& loop) {
    return loop.is<For>() &&
           (loop.as<For>()->kind == For::Kind::Blocks || loop.as<For>()->kind == For::Kind::Independent);
  };
  const bool runs_once = std::ranges::all_of(site.loops, runs_apart);
  int overlapping = 0;
  for (const Access& access : of_tensor) {
    bool apart = false;
    for (size_t axis = 0; access.buffer == region.buffer && axis < access.starts.size(); ++axis) {
      const Expr& start = access.starts[axis];
      const bool is_fixed = start.constant() || (runs_once && !start->reads_memory);
      const int64_t gap = is_fixed ? Facts().simplify(start - region.starts[axis]).constant().value_or(0) : 0;
      apart = apart || gap >= region.extents[axis] || -gap >= access.extents[axis];
    }
    if (!apart && ++overlapping > 1) return false;
  }
  const auto has_own_slices = [&](const Stmt& loop) {
    return runs_apart(loop) || (loop.is<For>() && moves_on(region, *loop.as<For>()));
  };
  return overlapping == 1 && !tensor->may_overlap && std::ranges::all_of(site.loops, has_own_slices);
}

bool is_plain_sum(const Stmt& stmt) {
  const auto* atomic = stmt.as<Atomic>();
  return atomic && atomic->kind == Atomic::Kind::Add && !atomic->previous && atomic->order == MemoryOrder::Relaxed &&
         atomic->value->type == DType::Float32;
}

bool is_only_added_to(const Buffer& tensor, const Stmt& body) {
  return !tensor->may_overlap && !any_of(body, [&](const Stmt& stmt) {
    const auto is_other_use = [&](const Access& access) {
      return root(access.buffer) == tensor && (access.kind != Access::Kind::Atomic || !is_plain_sum(stmt));
    };
    const Traits traits = traits_of(stmt);
    return std::max(traits.signals, traits.waits_for) >= Peers::OtherBlocks || stmt.is<Foreign>() ||
           (stmt.is<Atomic>() && !is_plain_sum(stmt)) || std::ranges::any_of(own_accesses(stmt), is_other_use);
  });
}

}  // namespace tegula
