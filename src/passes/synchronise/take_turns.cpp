// Makes the groups of consumers take turns at the matrix unit, so that one group's arithmetic runs during another's
// products. Left alone they fall into step, and the unit idles while all do arithmetic. Nothing is reordered.
//
// A group passes the turn on where each long stretch of arithmetic starts, and takes it again where that ends.
// Arithmetic in the shadow of the group's own products does not count: there turns cost more than they gain.
// Each group has a hardware barrier, at which it waits and its predecessor arrives.
#include <algorithm>
#include <utility>
#include <vector>

#include "ir/traits.h"
#include "ir/visit.h"
#include "passes/cost/resources.h"
#include "passes/shared/rings.h"
#include "passes/shared/teams.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

/// Operations for each thread, below which a stretch is too short to hide.
constexpr int64_t kLeastWork = 128;

int64_t work_in(const Stmt& stmt) {
  int64_t work = 0;
  walk(stmt, [&](const Stmt& inner) {
    const auto* loop = inner.as<Parallel>();
    if (!loop) return;
    walk_exprs(loop->body, [&](const Expr& node) {
      if (is_float(node->type) && node->op > Op::Cast) work += loop->layout.value().slots();
    });
  });
  return work;
}

/// Whether a group that holds the turn could wait here for one that needs it.
bool may_wait_with_turn(const Stmt& stmt) {
  const auto* step = stmt.as<RingStep>();
  return stmt.is<Jump>() || traits_of(stmt).waits_for >= Peers::Team || (step && slots_of(*step) < 2);
}

class Turns {
 public:
  Turns(const Launch& launch, const Target& target, int groups) : launch_(launch), target_(target), groups_(groups) {}

  Stmt take() const { return by_group(0, groups_, true); }
  Stmt pass() const { return by_group(0, groups_, false); }
  /// The last group gives the first its first turn, and the first takes the last turn passed.
  Stmt around(const Stmt& body) const {
    return block(
        {when(equal(group(), groups_ - 1), meet(groups_ - 1, false)), body, when(equal(group(), 0), meet(0, true))});
  }

  Stmt in_loop(const Stmt& stmt) const {
    Stmts body = statements_of(stmt.as<For>()->body);
    const auto is_nested = [](const Stmt& inner) {
      return !inner.is<Gemm, RingStep>() && contains<Gemm, RingStep>(inner);
    };
    if (any_of(stmt, may_wait_with_turn) || std::ranges::any_of(body, is_nested)) return stmt;
    std::vector<size_t> gemms;
    for (size_t index = 0; index < body.size(); ++index) {
      if (is_asynchronous_gemm(body[index])) gemms.push_back(index);
    }
    std::vector<std::pair<size_t, size_t>> stretches;
    for (size_t index = 0; index < gemms.size(); ++index) {
      const size_t next = gemms[(index + 1) % gemms.size()];
      int64_t work = 0;
      bool in_shadow = true;
      for (size_t at = gemms[index] + 1; at % body.size() != next; ++at) {
        const Stmt& inner = body[at % body.size()];
        const auto* wait = inner.as<Wait>();
        in_shadow = in_shadow && !(wait && wait->queue == Queue::Matrix && wait->pending == 0);
        work += in_shadow ? 0 : work_in(inner);
      }
      if (work >= kLeastWork) stretches.emplace_back(gemms[index] + 1, next);  // A Commit follows each GEMM.
    }
    if (stretches.empty()) return stmt;
    for (const auto& [from, to] : stretches) {
      body[from] = block({body[from], pass()});
      body[to] = block({take(), body[to]});
    }
    const Stmt loop = stmt.with(&For::body, block(body));
    const auto [from, to] = stretches.back();
    return to < from ? loop : block({take(), loop, pass()});
  }

 private:
  Expr group() const { return launch_.warp / (target_.register_group / target_.warp_size); }

  Stmt meet(int group, bool takes) const {
    return {Barrier{.threads = 2 * target_.register_group,
                    .waits = takes,
                    .owner = Barrier::Owner::Turn,
                    .key = takes ? group : (group + 1) % groups_},
            launch_.where};
  }

  Stmt by_group(int first, int end, bool takes) const {
    return first + 1 == end ? meet(first, takes)
                            : when(equal(group(), first), meet(first, takes), by_group(first + 1, end, takes));
  }

  const Launch& launch_;
  const Target& target_;
  int groups_;
};

}  // namespace

Launch take_turns(Launch launch, const Context& context) {
  const auto budget = RegisterBudget::of(launch, context.target);
  const int groups = budget ? budget->consumers / context.target.register_group : 0;
  if (groups < 2) return launch;
  const Turns turns(launch, context.target, groups);
  const Stmt consumer = team_with(launch.body, Team::Role::Consumer);
  bool taken = false;
  const Stmt body = rewrite_each<For>(consumer.as<Team>()->body, [&](const For& loop, const Stmt& stmt) {
    Stmt result = loop.stages > 0 ? turns.in_loop(stmt) : stmt;
    if (result.id() == stmt.id()) return result;
    taken = true;
    context.report.schedule.push_back(
        {stmt.where(), "matrix unit", "taken in turns", text("by {} groups of consumers", groups)});
    return result;
  });
  if (taken) launch.body = replace_team(launch.body, consumer.with(&Team::body, turns.around(body)));
  return launch;
}

}  // namespace tegula
