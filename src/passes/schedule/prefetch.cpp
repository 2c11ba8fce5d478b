// Runs the loads of a pipelined loop ahead in the user's own threads, as asynchronous copies into rings.
// It takes what `form_teams` has left.
//
//   for k < stages - 1:  load(k); commit
//   for k < n:           wait(stages - 2); barrier; load(k + stages - 1); commit; rest(k)
//
// The one barrier says both that slot k has landed and that everyone has finished with slot k - 1. With two stages,
// only one load is then in flight. If a step is too short to hide that, a second barrier lets the next load start
// before the wait.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "analysis/slices.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/cost/effort.h"
#include "passes/schedule/schedule.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

class Prefetcher {
 public:
  Prefetcher(const Stmt& loop, int slots, const Liveness& liveness)
      : loop_(*loop.as<For>()),
        slots_(slots),
        allocates_(contains<Allocate>(loop_.body)),
        liveness_(liveness),
        on_loop_(changed_by(loop_)) {}

  Slices slice(const Stmt& stmt, const Facts& facts) {
    const Stmts original = statements_of(stmt);
    Stmts consumer = original;
    Stmts producer(original.size());
    const Expr slot = cast(DType::Int32, loop_.variable % slots_);
    BufferMap ring_of;  // the tiles between their load and their last use
    std::vector<std::vector<Buffer>> last_used(original.size());
    const auto loads = find_rings(original, liveness_, [&](const Stmt& one) { return can_be_early(one); });
    for (size_t index = 0; index < original.size(); ++index) {
      const Stmt& current = original[index];
      if (loads.contains(index)) {
        const TileLoad& load = loads.at(index);
        ring_of[load.tile] = rings_.emplace_back(make_ring(load.tile, slots_));
        last_used[load.last_use].push_back(load.tile);
        producer[index] = in_slot(as_asynchronous(current), ring_of, slot);
        consumer[index] = {};
      } else if (current.is<If>() && !on_loop_.steers(current)) {
        const Slices parts =
            slice_control(current, facts, [&](const Stmt& part, const Facts& known) { return slice(part, known); });
        producer[index] = parts.producer;
        consumer[index] = parts.consumer;
      } else if (current.is<Let, Assume>() && !on_loop_.within(current)) {
        producer[index] = current;
      }
      if (!ring_of.empty()) consumer[index] = in_slot(consumer[index], ring_of, slot);
      for (const Buffer& tile : last_used[index]) ring_of.erase(tile);
    }
    return {block(producer), block(consumer)};
  }

  const std::vector<Buffer>& rings() const { return rings_; }

 private:
  bool can_be_early(const Stmt& stmt) const {
    // A copy that converts its elements passes through registers, and would gain nothing.
    const auto converts = [](const Stmt& one) {
      return one.is<Copy>() && one.as<Copy>()->from.buffer->type != one.as<Copy>()->to.buffer->type;
    };
    const auto made_here = [&](const Buffer& buffer) { return buffer->at_address; };
    return only_loads(stmt) && !stmt.is<Fill>() && !any_of(stmt, converts) &&
           (!on_loop_.within(as_asynchronous(stmt)) || reads_own_slice(stmt)) &&
           !(allocates_ && std::ranges::any_of(buffers_in(stmt), made_here));
  }

  /// Whether a copy reads a slice that is this round's alone, and that the round writes only afterwards.
  bool reads_own_slice(const Stmt& stmt) const {
    const auto* copy = stmt.as<Copy>();
    if (!copy || root(copy->from.buffer)->may_overlap || root(copy->from.buffer)->at_address) return false;
    const Region& slice = copy->from;
    const auto is_steady = [&](const Expr& start) { return !start->reads_memory && !on_loop_.of(start); };
    if (!std::ranges::all_of(slice.starts, is_steady) || !std::ranges::all_of(copy->to.starts, is_steady)) return false;
    bool is_read = false;
    bool is_spared = true;
    walk(loop_.body, [&](const Stmt& other) {
      is_read = is_read || other.id() == stmt.id();
      for (const Access& access : own_accesses(other)) {
        if (access.kind == Access::Kind::Read || root(access.buffer) != root(slice.buffer)) continue;
        is_spared = is_spared && is_read && access.buffer == slice.buffer && same(access.starts, slice.starts) &&
                    access.extents == slice.extents;
      }
    });
    return is_spared && moves_on(slice, loop_);
  }

  const For& loop_;
  int slots_;
  bool allocates_;
  const Liveness& liveness_;
  Dependence on_loop_;
  std::vector<Buffer> rings_;
};

Stmt pipeline(const Stmt& stmt, const Liveness& liveness, bool repeats, const Context& context) {
  const For& loop = *stmt.as<For>();
  const SourceLocation& where = stmt.where();
  const auto slots = static_cast<int>(
      std::min<int64_t>(context.budget.slots(loop.stages), loop.extent.constant().value_or(INT32_MAX)));
  if (slots < 2 || !can_load_ahead(loop)) return stmt;
  Prefetcher prefetcher(stmt, slots, liveness);
  const Slices slices = prefetcher.slice(loop.body, {});
  if (prefetcher.rings().empty()) return stmt;

  const auto fetch = [&](const Expr& iteration) {
    const Stmt loads = duplicate(substitute(slices.producer, {{loop.variable, iteration}}));
    return block({when(iteration < loop.extent, loads), {Commit{Queue::Loads}, where}});
  };
  const Stmt barrier(Barrier{}, where);
  const auto wait = [&](int pending) {
    return Stmt(Wait{.queue = Queue::Loads, .pending = pending, .writes = prefetcher.rings()}, where);
  };
  const Effort work = total_effort(slices.consumer, context.target);
  const bool is_short =
      slots == 2 && work.matrix + work.arithmetic < static_cast<double>(context.target.rates.memory_cycles);
  const Stmt next = fetch(loop.variable + (slots - 1));
  const Stmt steps =
      is_short ? block({barrier, next, wait(slots - 1), {Barrier{}, where}}) : block({wait(slots - 2), barrier, next});
  std::vector<std::string> names;
  for (const Buffer& ring : prefetcher.rings()) names.push_back(ring->name);
  context.report.schedule.push_back(
      {where, join(names), text("ring of {}", slots), "filled ahead by the same threads"});
  return block({repeats ? barrier : Stmt(), repeat("early", slots - 1, fetch, For::kUnrollFully),
                stmt.with(&For::body, block({steps, slices.consumer}))});
}

}  // namespace

Launch prefetch(Launch launch, const Context& context) {
  if (!context.target.has(CopyInstruction::Asynchronous)) return launch;
  // Liveness is judged on the body as it stands, so a loop waits for a round after those around it.
  std::set<const void*> tried;
  const auto is_untried = [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    return loop && loop->stages > 1 && !tried.contains(loop->variable.get());
  };
  while (any_of(launch.body, is_untried)) {
    const Liveness liveness(launch.body);
    const std::function<Stmt(const Stmt&, bool)> visit = [&](const Stmt& stmt, bool repeats) {
      if (!is_untried(stmt)) {
        return map_fields(stmt,
                          {.stmt = [&](const Stmt& inner) { return visit(inner, repeats || stmt.is<For, While>()); }});
      }
      tried.insert(stmt.as<For>()->variable.get());
      return pipeline(stmt, liveness, repeats, context);
    };
    launch.body = visit(launch.body, false);
  }
  return launch;
}

}  // namespace tegula
