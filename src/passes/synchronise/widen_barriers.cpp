// On a target whose only barrier is the whole block's, lifts a team's barriers out of the team.
//
//   team { a; for k: { barrier; b } }   =>   team { a }; for k: { barrier; team { b } }
//
// Teams that ran side by side now take turns, which nothing can tell where they have no way to signal each other.
#include "ir/visit.h"
#include "passes/shared/lift_barriers.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {

Launch widen_barriers(Launch launch, const Context& context) {
  const Target& target = context.target;
  if (target.named_barriers > 1 || !contains<Team>(launch.body)) return launch;
  const Dependence on_thread = Dependence::on_thread(launch);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* team = stmt.as<Team>();
    if (!team || team->count == launch.threads || !any_of(stmt, is_team_barrier)) return stmt;
    if (team->count > 1 && (team->count != target.warp_size || team->first % target.warp_size != 0))
      return lift_barriers(stmt, launch, site.team, on_thread);
    return rewrite(stmt, [&](const Stmt& inner) {
      if (!is_team_barrier(inner)) return inner;
      return team->count == 1 ? Stmt()
                              : Stmt(Barrier{.span = Barrier::Span::Warp, .threads = team->count}, inner.where());
    });
  });
  return with_room_for_votes(std::move(launch), target);
}

}  // namespace tegula
