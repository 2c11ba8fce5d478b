#include "passes/shared/context.h"

namespace tegula {

Facts Context::facts(const Launch& launch) const {
  return Facts::on_entry(program, launch)
      .within(launch.lane, target.warp_size)
      .within(launch.warp, ceil_divide(launch.threads, target.warp_size));
}

Expr Context::belongs(const Launch& launch, const Threads& team) const {
  const int end = team.first + team.count;
  return both(both(launch.thread >= team.first, launch.thread < end),
              both(launch.warp >= team.first / target.warp_size, launch.warp < ceil_divide(end, target.warp_size)));
}

Stmt Context::rewrite(const Launch& launch, const std::function<Stmt(const Stmt&, const Site&)>& change) const {
  const std::function<Stmt(const Stmt&, const Site&)> visit = [&](const Stmt& stmt, const Site& site) -> Stmt {
    if (stmt.is<Parallel>()) return change(stmt, site);
    Site inner = site;
    if (stmt.is<For, While>()) inner.loops.push_back(stmt);
    if (const auto* team = stmt.as<Team>()) {
      inner.team = {team->first, team->count};
      inner.facts = site.facts.assuming(belongs(launch, inner.team));
    }
    const Stmt rebuilt = map_children(stmt, inner.facts, [&](const Stmt& child, const Facts& known) {
      return visit(child, {known, inner.team, inner.loops});
    });
    return rebuilt && (!stmt.is<Block>() || rebuilt.is<Block>()) ? change(rebuilt, site) : rebuilt;
  };
  return visit(launch.body, {facts(launch), {0, launch.threads}});
}

}  // namespace tegula
