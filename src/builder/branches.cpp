#include <algorithm>

#include "analysis/evaluate.h"
#include "builder/buffers.h"
#include "builder/control.h"
#include "builder/reducers.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

constexpr int kGroupThreads = 128;

/// A condition as the part that only the thread index decides, and the rest.
struct Conjunction {
  Expr of_thread = boolean(true);
  Expr rest = boolean(true);
};

void split(const Expr& condition, const Var& thread, Conjunction& parts) {
  if (condition->op == Op::And) {
    for (const Expr& operand : condition->operands) split(operand, thread, parts);
    return;
  }
  Expr& part = evaluate(condition, {{thread, {0}}}, 1) ? parts.of_thread : parts.rest;
  part = both(part, condition);
}

/// Those of `threads` for which `condition` may hold.
std::vector<int> passing(const std::vector<int>& threads, const Var& thread, const Expr& condition) {
  Conjunction parts;
  split(condition, thread, parts);
  const auto values = evaluate(parts.of_thread, {{thread, {threads.begin(), threads.end()}}}, threads.size());
  std::vector<int> kept;
  for (size_t index = 0; index < threads.size(); ++index) {
    if (!values || (*values)[index] != 0) kept.push_back(threads[index]);
  }
  return kept;
}

void assume_in_top(Builder& builder, const Expr& condition) {
  Frame& frame = builder.top();
  frame.reachable = frame.reachable && !(frame.facts.prove(negation(condition)) && frame.facts.cannot_wrap(condition));
  frame.facts = frame.facts.assuming(condition);
  if (!builder.in_launch()) return;
  const Var& thread = builder.launch("a branch").thread;
  if (!uses(condition, thread)) return;
  frame.threads = passing(frame.threads, thread, condition);
  frame.reachable = frame.reachable && !frame.threads.empty();
}

/// `body`, run by those of the current block's threads that pass `condition`, which only the thread index decides.
Stmt on_threads(Builder& builder, const Expr& condition, const Stmt& body, const SourceLocation& where) {
  const std::vector<int> threads = passing(builder.top().threads, builder.launch("a branch").thread, condition);
  if (!body || threads.empty()) return {};
  const int count = static_cast<int>(threads.size());
  const bool is_range = threads.back() - threads.front() + 1 == count;
  if (!is_range && needs_team(body)) {
    throw Error(where, "tile operations need consecutive threads, but those that pass `{}` are not",
                to_string(condition));
  }
  if (threads == builder.top().threads) return body;
  if (!is_range) return {If{condition, body}, where};
  if (jumps_out(body)) {
    throw Error(where, "`break` and `continue` cannot leave a branch that only some threads take with tile operations");
  }
  if (any_of(body, [](const Stmt& inner) {
        return inner.is<Barrier>() && inner.as<Barrier>()->span == Barrier::Span::Grid;
      })) {
    throw Error(where, "every thread must reach T.sync_grid, but only some pass `{}`", to_string(condition));
  }
  return {Team{threads.front(), count, body}, where};
}

/// Whether these threads surely have nothing to do in `stmt`.
bool leaves_idle(const Stmt& stmt, const std::vector<int>& threads, const Var& thread) {
  if (const auto* team = stmt.as<Team>())
    return std::ranges::none_of(threads,
                                [&](int one) { return one >= team->first && one < team->first + team->count; });
  if (const auto* branch = stmt.as<If>()) {
    return (passing(threads, thread, branch->condition).empty() || leaves_idle(branch->then, threads, thread)) &&
           leaves_idle(branch->otherwise, threads, thread);
  }
  const auto is_idle = [&](const Stmt& inner) { return leaves_idle(inner, threads, thread); };
  return !stmt || (stmt.is<Block>() && std::ranges::all_of(stmt.as<Block>()->body, is_idle));
}

Stmt finish_branch(Builder& builder, const Frame& frame) {
  const Stmt then = frame.then ? *frame.then : block(frame.body);
  const Stmt otherwise = frame.then ? block(frame.body) : Stmt();
  if (!then && !otherwise) return {};
  const Var& thread = builder.launch("a branch").thread;
  const auto collective = [](const Stmt& side) { return needs_team(side) || contains<Team>(side); };
  if (!depends_on_thread(builder, frame.condition) || (!collective(then) && !collective(otherwise))) {
    return {If{frame.condition, then, otherwise}, frame.where};
  }
  Conjunction parts;
  split(frame.condition, thread, parts);
  const Expr rest = agreed(builder, parts.rest, "the condition round a tile operation", frame.where);
  const Stmt team = on_threads(builder, parts.of_thread, then, frame.where);
  if (rest.is(1)) return block({team, on_threads(builder, negation(parts.of_thread), otherwise, frame.where)});
  // In a chain of roles, the threads of one have no part in the later ones, whatever else the test says.
  if (!leaves_idle(otherwise, passing(builder.top().threads, thread, parts.of_thread), thread)) {
    throw UnsupportedError(frame.where, "`{}` picks threads for tile operations, tests other values and has an `else`",
                           to_string(frame.condition))
        .hint("test the thread index in an `if` of its own");
  }
  return block({{If{rest, team}, frame.where}, otherwise});
}

}  // namespace

bool needs_team(const Stmt& stmt) {
  if (!stmt || stmt.is<Team>()) return false;
  if (!stmt.is<Block, If, For, While>()) return is_collective(stmt);
  bool found = false;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found = found || needs_team(inner); }});
  return found;
}

void open_if(Builder& builder, const Expr& condition) {
  if (!builder.in_launch()) {
    throw UnsupportedError(builder.where, "`if` on the run-time value `{}` outside T.Kernel", to_string(condition))
        .hint("move the branch into the kernel");
  }
  builder.check(condition);
  Frame& frame =
      builder.open(Frame::Kind::Branch, [&builder](const Frame& finished) { return finish_branch(builder, finished); });
  frame.condition = truth(condition);
  assume_in_top(builder, frame.condition);
}

void open_else(Builder& builder) {
  const Frame first = builder.take();
  Frame& frame = builder.open(Frame::Kind::Branch, first.wrap);
  frame.where = first.where;
  frame.condition = first.condition;
  frame.then = block(first.body);
  resume_reducers(builder, first);
  assume_in_top(builder, negation(frame.condition));
}

void open_groups(Builder& builder, const Shape& groups) {
  builder.require_team("T.ws");
  const Launch& launch = builder.launch("T.ws");
  if (groups.empty()) throw Error(builder.where, "T.ws needs at least one group");
  if (std::ranges::count(groups, -1) > 0) return open_if(builder, boolean(true));
  for (const int64_t group : groups) {
    if (group >= 0 && group < launch.threads / kGroupThreads) continue;
    throw Error(builder.where, "T.ws names group {} of {} threads, but the block has {} threads", group, kGroupThreads,
                launch.threads);
  }
  const auto [least, most] = std::ranges::minmax(groups);
  Expr condition = both(launch.thread >= least * kGroupThreads, launch.thread < (most + 1) * kGroupThreads);
  for (int64_t group = least; group < most; ++group) {
    if (std::ranges::count(groups, group) == 0) {
      condition = both(condition, negation(equal(launch.thread / kGroupThreads, group)));
    }
  }
  open_if(builder, condition);
}

Expr choose_lazily(Builder& builder, const Expr& condition, const std::function<Expr()>& then,
                   const std::function<Expr()>& otherwise) {
  const Expr test = truth(condition);
  const auto side = [&](const Expr& taken, const std::function<Expr()>& make) {
    builder.open(Frame::Kind::Operand).condition = taken;
    assume_in_top(builder, taken);
    const Expr value = make();
    const Frame frame = builder.take();
    return std::pair(block(frame.body), value);
  };
  const auto [first_work, first] = side(test, then);
  const auto [second_work, second] = side(negation(test), otherwise);
  if (!first_work && !second_work) return choose(test, first, second, builder.where);
  const Element result = scratch(builder, "chosen", promoted(first->type, second->type));
  builder.check(test);
  builder.append({If{test, block({first_work, assign(result, first, builder.where)}),
                     block({second_work, assign(result, second, builder.where)})},
                  builder.where});
  return builder.let("chosen", load(result));
}

}  // namespace tegula::builder
