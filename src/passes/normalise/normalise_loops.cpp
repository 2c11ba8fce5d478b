// Brings the program into the few forms that inference and barriers know: every Parallel has constant, positive
// extents, a store that all threads would repeat runs once, threads meet again at the end of each iteration, no
// condition around a tile operation reads a fragment, and the layouts of fragments count from the block's first thread.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/in_place_calls.h"
#include "passes/shared/lift_barriers.h"
#include "passes/shared/load_queue.h"
#include "passes/shared/teams.h"

namespace tegula {
namespace {

/// Iterations for each thread in one chunk of a loop with run-time extents: enough for the widest vector.
constexpr int64_t kChunkPerThread = 8;

/// Cuts each run-time axis into chunks of constant size, with a serial loop over them.
Stmt with_constant_extents(const Stmt& stmt, const Site& site) {
  Parallel loop = *stmt.as<Parallel>();
  int64_t wanted = kChunkPerThread * site.team.count;
  for (const Expr& extent : loop.extents) {
    if (site.facts.bounds(extent).most <= 0 || !loop.body) return {};
    wanted = ceil_divide(wanted, extent.constant().value_or(1));
  }
  std::vector<For> chunks;
  for (size_t axis = loop.axes.size(); axis-- > 0;) {
    const Expr extent = site.facts.simplify(loop.extents[axis]);
    loop.extents[axis] = extent;
    if (extent.constant()) continue;
    int64_t size = wanted;
    while (size / 2 >= site.facts.bounds(extent).most) size /= 2;
    wanted = ceil_divide(wanted, size);
    const Var chunk("chunk", extent->type);
    const Var within(loop.axes[axis]->name);
    const Expr index = chunk * size + within;
    loop.body = when(index < extent, substitute(loop.body, {{loop.axes[axis], index}}));
    loop.axes[axis] = within;
    loop.extents[axis] = size;
    chunks.push_back({.variable = chunk, .extent = (extent + (size - 1)) / size, .kind = For::Kind::Independent});
  }
  Stmt result(std::move(loop), stmt.where());
  for (For& outer : chunks) {
    outer.body = result;
    result = {std::move(outer), stmt.where()};
  }
  return result;
}

/// Turns a branch whose sides store to the same elements into stores of a choice. A guarded load of a tile is then a
/// copy like any other, which can use vectors and run ahead.
Stmt choose_values(const If& branch, const Stmt& stmt, const Context& context) {
  Stmts stores = statements_of(branch.then);
  const Stmts others = statements_of(branch.otherwise);
  const Effects test = effects_of(branch.condition);
  if (stores.size() != others.size() || test.conflicts(effects_of(stmt))) return stmt;
  if (stores.empty()) return {};
  // In a call that works in place, one store may change what the test of the next would read.
  const Effects earlier = effects_of(block({stores.begin(), stores.end() - 1}));
  const bool is_named = test.conflicts({.writes = overwritten_inputs(earlier, context)});
  const Var holds("holds", DType::Bool);
  const Expr condition = is_named ? Expr(holds) : branch.condition;
  for (size_t index = 0; index < stores.size(); ++index) {
    const auto* one = stores[index].as<Store>();
    const auto* other = others[index].as<Store>();
    if (!one || !other || one->to.buffer != other->to.buffer || !same(one->to.indices, other->to.indices)) return stmt;
    // The side that loads comes first, where copies look for it.
    const bool swaps = other->value->reads_memory && !one->value->reads_memory;
    const Expr value =
        swaps ? select(negation(condition), other->value, one->value) : select(condition, one->value, other->value);
    stores[index] = stores[index].with(&Store::value, value);
  }
  return block({is_named ? Stmt(Let{holds, branch.condition}, stmt.where()) : Stmt(), block(stores)});
}

bool reads_fragment(const Expr& expr) {
  return std::ranges::any_of(effects_of(expr).reads, [](const Buffer& read) { return read->scope == Scope::Fragment; });
}

/// Turns a `continue` that only some threads may take into a branch, after which all of them can meet at a barrier.
Stmt rejoin_threads(const Stmt& stmt, const Dependence& on_thread) {
  if (!stmt.is<For, While>()) return stmt;
  const auto parts_threads = [&](const Stmt& inner) {
    return inner.is<If>() && on_thread.of(inner.as<If>()->condition) && jumps_out(inner);
  };
  if (!any_of(stmt, parts_threads)) return stmt;
  return map_fields(stmt, {.stmt = [&](const Stmt& body) { return without_continue(body, stmt.where()); }});
}

/// Lets all threads reach the user's barriers in a loop or branch that they take separately. That cannot be done for
/// one with a tile operation or a wait, on whose course the language demands that they agree.
Stmt meet_at_barriers(const Stmt& stmt, const Launch& launch, Threads team, const Dependence& varies) {
  if (!any_of(stmt, is_team_barrier)) return stmt;
  const auto needs_agreement = [](const Stmt& inner) {
    return waits_for_team(inner) ||
           (!inner.is<Block, If, For, While>() && !is_team_barrier(inner) && is_collective(inner));
  };
  if (varies.steers(stmt) && !jumps_out(stmt) && !any_of(stmt, needs_agreement))
    return lift_barriers(stmt, launch, team, varies);
  if (const auto* inner = stmt.as<Team>()) team = {inner->first, inner->count};
  return map_fields(stmt, {.stmt = [&](const Stmt& part) { return meet_at_barriers(part, launch, team, varies); }});
}

/// Makes one iteration of a Parallel from each store that all threads agree on, if it goes to a fragment or may update
/// memory in place. Threads that each did it would race. `tensors` are those that the launch reads.
Stmt store_once(const Stmt& stmt, const Dependence& on_thread, const Dependence& on_tensors, const BufferSet& tensors) {
  if (stmt.is<Parallel>() || on_thread.steers(stmt)) return stmt;
  const auto* store = stmt.as<Store>();
  if (!store)
    return map_fields(stmt,
                      {.stmt = [&](const Stmt& inner) { return store_once(inner, on_thread, on_tensors, tensors); }});
  const Buffer& to = root(store->to.buffer);
  const auto is_overwritten = [written = Effects{.writes = {to}}](const Buffer& read) {
    return written.clobbers_in_place(read);
  };
  const bool in_place = to->scope == Scope::Global
                            ? on_tensors.within(stmt) && std::ranges::any_of(tensors, is_overwritten)
                            : to->scope != Scope::Local && effects_of(stmt).reads.contains(to);
  if ((to->scope != Scope::Fragment && !in_place) || on_thread.within(stmt)) return stmt;
  return parallel(
      {}, [&](const Exprs&) { return stmt; }, stmt.where());
}

/// Parts a store from its reads of elements that other threads may be storing to, so that a barrier can go between.
Stmt read_before_storing(const Stmt& stmt, const Dependence& on_thread) {
  const auto* store = stmt.as<Store>();
  if (!store || (store->to.buffer->scope != Scope::Shared && store->to.buffer->scope != Scope::Fragment)) return stmt;
  const bool own_element = std::ranges::any_of(store->to.indices, [&](const Expr& at) { return on_thread.of(at); });
  const auto may_race = [&](const Access& access) {
    return access.kind == Access::Kind::Read && root(access.buffer) == root(store->to.buffer) &&
           !(own_element && same(access.starts, store->to.indices));
  };
  if (std::ranges::none_of(own_accesses(stmt), may_race)) return stmt;
  const Var value("value", store->value->type);
  return block({{Let{value, store->value}, stmt.where()}, stmt.with(&Store::value, value)});
}

Stmt bind_condition(const Stmt& stmt) {
  const auto* branch = stmt.as<If>();
  const auto* loop = stmt.as<While>();
  const Expr condition = branch ? branch->condition : loop ? loop->condition : Expr();
  if (!condition || !reads_fragment(condition) || !is_collective(stmt)) return stmt;
  const Var holds("holds", DType::Bool);
  const Stmt binding(Let{holds, condition}, stmt.where());
  if (branch) return block({binding, stmt.with(&If::condition, holds)});
  return {While{boolean(true), block({binding, when(negation(holds), {Jump{}, stmt.where()}), loop->body})},
          stmt.where()};
}

}  // namespace

Launch normalise_loops(Launch launch, const Context& context) {
  if (any_of(launch.body, is_team_barrier)) {
    const Dependence varies(launch.body, [&](const Expr& node) { return node.get() == launch.thread.get(); });
    launch.body = meet_at_barriers(launch.body, launch, {0, launch.threads}, varies);
  }
  const Dependence on_thread = Dependence::on_thread(launch);
  launch.body = rewrite(launch.body, [&](const Stmt& stmt) { return rejoin_threads(stmt, on_thread); });
  BufferSet tensors = effects_of(launch.body).reads;
  std::erase_if(tensors, [](const Buffer& buffer) { return buffer->scope != Scope::Global; });
  const Dependence on_tensors(
      launch.body, [](const Expr& node) { return node->op == Op::Load && node->buffer->scope == Scope::Global; });
  launch.body = store_once(launch.body, Dependence::on_thread(launch), on_tensors, tensors);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (const auto copy = copy_of(stmt); copy && volume(copy->to.extents) == 0) return Stmt();
    if (const auto* fill = stmt.as<Fill>(); fill && volume(fill->to.extents) == 0) return Stmt();
    const auto choose = [&](const If& branch, const Stmt& whole) { return choose_values(branch, whole, context); };
    return stmt.is<Parallel>() ? with_constant_extents(rewrite_each<If>(stmt, choose), site)
                               : read_before_storing(bind_condition(stmt), on_thread);
  });
  launch.body = name_awaited_buffers(launch.body);
  launch.body = find_signalling_teams(launch, context);
  launch.body = give_fragments_to_teams(launch, context);
  return launch;
}

}  // namespace tegula
