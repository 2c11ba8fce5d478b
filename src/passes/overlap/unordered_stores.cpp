#include "passes/overlap/unordered_stores.h"

#include <algorithm>

#include "analysis/slices.h"
#include "ir/traits.h"
#include "ir/visit.h"

namespace tegula {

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
