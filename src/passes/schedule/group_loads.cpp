// Makes one statement of the loads that fill a tile between them, so that the tile can become a ring.
//
//   for u in 4: { p = Table[u]; copy(K[p], k[16 u]); copy(V[p], v[16 u]) }
//   =>  for u in 4: { p = Table[u]; copy(K[p], k[16 u]) };  for u in 4: { p = Table[u]; copy(V[p], v[16 u]) }
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "passes/schedule/schedule.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

/// A loop that loads several tiles at once, as one loop for each, if none of those would wait for its loads.
Stmt parted_by_tile(const Stmt& stmt, const Facts& facts) {
  const Effects effects = effects_of(stmt);
  Stmts bindings, loops;
  for (const Stmt& part : statements_of(stmt.as<Parallel>()->body)) {
    if (part.is<Let>()) {
      bindings.push_back(part);
    } else {
      loops.push_back(stmt.with(&Parallel::body, block({block(bindings), part})));
    }
  }
  const auto is_written = [&](const Buffer& read) { return effects.writes.contains(read); };
  const auto runs_ahead = [&](const Stmt& loop) { return is_plain_load(loop) && asynchronous_bytes(loop, facts) > 0; };
  if (loops.size() < 2 || loops.size() != effects.writes.size() || !std::ranges::all_of(loops, runs_ahead) ||
      std::ranges::any_of(effects.reads, is_written)) {
    return stmt;
  }
  for (Stmt& loop : loops) loop = duplicate(loop);
  return block(loops);
}

/// The run with its bindings first, and then a statement for each tile. Null unless each of those fills its tile.
Stmt regrouped(const Stmts& run) {
  const Effects effects = effects_of(block(run));
  const auto is_simple = [](const Stmt& stmt) {
    return stmt.is<Let, Assume>() || (overwritten_by(stmt) && !stmt.is<If>());
  };
  const auto is_written = [&](const Buffer& read) { return effects.writes.contains(read); };
  if (std::ranges::all_of(run, is_simple) || std::ranges::any_of(effects.reads, is_written)) return {};
  Stmts result, loads;
  for (const Stmt& stmt : run) (stmt.is<Let, Assume>() ? result : loads).push_back(stmt);
  std::vector<Buffer> tiles;
  walk(block(loads), [&](const Stmt& stmt) {
    if (!is_plain_load(stmt)) return;
    const Buffer tile = *effects_of(stmt).writes.begin();
    if (std::ranges::count(tiles, tile) == 0) tiles.push_back(tile);
  });
  for (const Buffer& tile : tiles) {
    const std::function<Stmt(const Stmt&)> own_part = [&](const Stmt& stmt) {
      if (stmt.is<Let, Assume>()) return stmt;
      if (!effects_of(stmt).writes.contains(tile)) return Stmt();
      return is_plain_load(stmt) ? stmt : map_fields(stmt, {.stmt = own_part});
    };
    Stmt own = duplicate(own_part(block(loads)));
    if (own.is<Block>())
      own = {For{.variable = Var("once"), .extent = 1, .body = own}, own.as<Block>()->body[0].where()};
    if (overwritten_by(own) != tile) return {};
    result.push_back(own);
  }
  return block(result);
}

Stmt group_runs(const Block& sequence) {
  Stmts result, run;
  const auto end_run = [&] {
    const Stmt grouped = regrouped(run);
    result.push_back(grouped ? grouped : block(run));
    run.clear();
  };
  for (const Stmt& stmt : sequence.body) {
    if (only_loads(stmt)) {
      run.push_back(stmt);
    } else {
      end_run();
      result.push_back(stmt);
    }
  }
  end_run();
  return block(result);
}

}  // namespace

Launch group_loads(Launch launch, const Context& context) {
  if (!context.target.has(CopyInstruction::Asynchronous)) return launch;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto has_rings = [&](const Stmt& loop) {
      return loop.is<For>() && context.budget.slots(loop.as<For>()->stages) > 1;
    };
    return stmt.is<Parallel>() && std::ranges::any_of(site.loops, has_rings) ? parted_by_tile(stmt, site.facts) : stmt;
  });
  const Dependence on_thread = Dependence::on_thread(launch);
  const std::function<Stmt(const Stmt&, bool)> visit = [&](const Stmt& stmt, bool is_pipelined) {
    if (stmt.is<Parallel>() || on_thread.steers(stmt)) return stmt;
    is_pipelined = is_pipelined || (stmt.is<For>() && stmt.as<For>()->stages > 0);
    const Stmt rebuilt = map_fields(stmt, {.stmt = [&](const Stmt& inner) { return visit(inner, is_pipelined); }});
    const bool is_whole_body = is_pipelined && rebuilt.is<Block>() && !only_loads(rebuilt);
    return is_whole_body ? group_runs(*rebuilt.as<Block>()) : rebuilt;
  };
  launch.body = visit(launch.body, false);
  return launch;
}

}  // namespace tegula
