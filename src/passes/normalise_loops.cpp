// Brings the program into the few forms that inference knows: every Parallel has constant, positive extents, a store
// that all threads would repeat runs once, and no condition around a tile operation reads a fragment.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/passes.h"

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

bool reads_fragment(const Expr& expr) {
  return std::ranges::any_of(effects_of(expr).reads, [](const Buffer& read) { return read->scope == Scope::Fragment; });
}

/// Makes one iteration of a Parallel from each store that all threads agree on, if it goes to a fragment or updates
/// memory in place. Threads that each did it would race.
Stmt store_once(const Stmt& stmt, const Dependence& on_thread) {
  if (stmt.is<Parallel>() || on_thread.steers(stmt)) return stmt;
  const auto* store = stmt.as<Store>();
  if (!store) return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return store_once(inner, on_thread); }});
  const Buffer& to = root(store->to.buffer);
  const bool in_place = to->scope != Scope::Local && effects_of(stmt).reads.contains(to);
  if ((to->scope != Scope::Fragment && !in_place) || on_thread.within(stmt)) return stmt;
  return parallel(
      {}, [&](const Exprs&) { return stmt; }, stmt.where());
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
  launch.body = store_once(launch.body, Dependence::on_thread(launch));
  launch.body = context.rewrite(launch, [](const Stmt& stmt, const Site& site) {
    if (const auto* copy = stmt.as<Copy>(); copy && volume(copy->to.extents) == 0) return Stmt();
    if (const auto* fill = stmt.as<Fill>(); fill && volume(fill->to.extents) == 0) return Stmt();
    return stmt.is<Parallel>() ? with_constant_extents(stmt, site) : bind_condition(stmt);
  });
  return launch;
}

}  // namespace tegula
