// Brings a whole warp to each warp operation that names only some of its lanes, so that no target needs masks.
//
//   if c: { a; x = ballot(p); b }   =>   if c: a; x = ballot(c and p); if c: b
//
// Runs before `fit_warps`, which takes every lane to be there.
#include "ir/visit.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/lift_barriers.h"

namespace tegula {

Launch gather_lanes(Launch launch, const Context& /*context*/) {
  if (!any_of(launch.body, is_partial_shuffle)) return launch;
  const Dependence on_thread = Dependence::on_thread(launch);
  const std::function<Stmt(const Stmt&, const Threads&)> visit = [&](const Stmt& stmt, const Threads& team) {
    if (!any_of(stmt, is_partial_shuffle)) return stmt;
    if (on_thread.steers(stmt)) return lift_barriers(stmt, launch, team, on_thread, true);
    const auto* members = stmt.as<Team>();
    const Threads inside = members ? Threads{members->first, members->count} : team;
    if (members && inside != Threads{0, launch.threads} && !inside.are_whole(kLanes)) {
      throw UnsupportedError(stmt.where(),
                             "a warp operation with a mask stands beside tile operations of part of a warp")
          .hint("give it an `if` of its own");
    }
    return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return visit(inner, inside); }});
  };
  launch.body = rewrite_each<Shuffle>(visit(launch.body, {0, launch.threads}), [](const Shuffle&, const Stmt& stmt) {
    return stmt.with(&Shuffle::partial, false);
  });
  return launch;
}

}  // namespace tegula
