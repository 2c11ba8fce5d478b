// Issues the last GEMM of a pipelined loop one iteration late, right after the next iteration's first, so that the
// arithmetic between the two runs in its shadow. On attention:
//
//   QK(t); softmax(t); rescale(t); PV(t)      =>      QK(t); rescale(t - 1); PV(t - 1); softmax(t)
//
// No dependence is reversed. The first and last iterations are peeled, and `place_waits` then finds the waits.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/traits.h"
#include "passes/cost/resources.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

/// Scalars that must fit beside the fragments, all of which are live at once in the new order.
constexpr int kScalarRegisters = 20;
/// Each statement is held against each other one.
constexpr size_t kLongestBody = 128;

bool depends_on(const Stmt& later, const Stmt& earlier) {
  bool found = effects_of(later).conflicts(effects_of(earlier));
  walk_exprs(later, [&](const Expr& node) {
    found = found || (node->op == Op::Variable && uses_definitions_of(node, earlier));
  });
  for (const Stmt& part : statements_of(earlier)) {
    found = found || (part.is<Allocate>() && buffers_in(later).contains(part.as<Allocate>()->buffer));
  }
  return found;
}

/// Whether statements may change places when their effects allow it: nothing else orders them.
bool is_reorderable(const Stmt& stmt) {
  const auto* step = stmt.as<RingStep>();
  if (step) return slots_of(*step) > 1;  // A single slot must be released before the next is awaited.
  const Traits traits = traits_of(stmt);
  return !stmt.is<Team, Jump>() && !traits.observable && !orders_memory(stmt) && traits.step != Traits::Step::Drains;
}

Stmt issue_late(const Stmt& stmt, int64_t most_registers, Report& report) {
  const For& loop = *stmt.as<For>();
  const Stmts body = statements_of(loop.body);
  if (loop.stages < 2 || body.size() > kLongestBody || loop.extent.constant().value_or(2) < 2 ||
      array_registers(stmt) + kScalarRegisters > most_registers || any_of(loop.body, std::not_fn(is_reorderable))) {
    return stmt;
  }
  const auto is_release = [](const Stmt& inner) { return is_step(inner, RingStep::Kind::Release); };
  const auto first = std::ranges::find_if(body, is_asynchronous_gemm);
  const auto last = std::find_if_not(body.rbegin(), body.rend(), is_release);
  if (last == body.rend() || !is_asynchronous_gemm(*last) || last.base() - 1 == first) return stmt;
  const auto awaits =
      std::find_if_not(last + 1, body.rend(), [](const Stmt& inner) { return is_step(inner, RingStep::Kind::Await); });
  const Stmt head = block({body.begin(), first + 1});
  Stmt tail = block({awaits.base(), last.base()});
  const Stmt releases = block({last.base(), body.end()});

  // What does not touch the late GEMM's tiles goes first, to run while it does.
  Stmts early, late;
  for (auto inner = first + 1; inner != awaits.base(); ++inner) {
    const bool waits = effects_of(*inner).conflicts(effects_of(*last)) || depends_on(*inner, block(late));
    (waits ? late : early).push_back(*inner);
  }
  const auto can_be_late = [&](const Stmt& part) {
    bool bound_here = uses(part, loop.variable);
    walk_exprs(part, [&](const Expr& node) {
      bound_here = bound_here || (node->op == Op::Variable && uses_definitions_of(node, loop.body) &&
                                  !uses_definitions_of(node, part));
    });
    const auto allocated_here = [&](const Stmt& inner) { return inner.is<Allocate>() && depends_on(part, inner); };
    return !bound_here && !any_of(loop.body, allocated_here) && !effects_of(part).conflicts(effects_of(head));
  };
  if (!can_be_late(block({tail, releases})) || effects_of(releases).conflicts(effects_of(block(early))) ||
      !contains<Parallel>(block(early)))
    return stmt;
  // What only that GEMM needs goes with it, and runs while the first one does.
  for (size_t index = late.size(); index-- > 0;) {
    const Stmt after = block({late.begin() + static_cast<int64_t>(index) + 1, late.end()});
    if (!late[index].is<Parallel>() || !can_be_late(late[index]) || depends_on(after, late[index])) continue;
    tail = block({late[index], tail});
    late[index] = {};
  }

  const Var variable(loop.variable->name, loop.variable->type);
  For steady = loop;
  steady.variable = variable;
  steady.extent = loop.extent - 1;
  steady.body =
      duplicate(substitute(block({head, tail, block(early), releases, block(late)}), {{loop.variable, variable + 1}}));
  report.schedule.push_back({last->where(), last->as<Gemm>()->c.buffer->name, "issued one iteration late",
                             "the arithmetic before it runs in its shadow"});
  return when(loop.extent > 0,
              block({duplicate(substitute(block({head, block(early), block(late)}), {{loop.variable, 0}})),
                     {std::move(steady), stmt.where()},
                     tail,
                     releases}));
}

}  // namespace

Launch order_issue(Launch launch, const Context& context) {
  const auto budget = RegisterBudget::of(launch, context.target);
  if (!budget) return launch;
  launch.body = rewrite_each<For>(launch.body, [&](const For&, const Stmt& stmt) {
    return issue_late(stmt, budget->after_trade(1, RegisterBudget::kFewest), context.report);
  });
  return launch;
}

}  // namespace tegula
