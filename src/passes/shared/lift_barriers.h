// Control flow that only some threads of a team take, as steps that all of them reach, so that barriers can stand
// between those.
//
//   if c: { a; barrier; b }        =>   if c: a; barrier; if c: b
//   while c: { a; barrier; b }     =>   loop: { go = c; if no thread goes: break; if go: a; barrier; if go: b }
#pragma once

#include "analysis/dependence.h"
#include "passes/shared/context.h"

namespace tegula {

/// Whether this is a barrier at which all threads of the team that runs it meet.
bool is_team_barrier(const Stmt& stmt);
/// Whether this is a warp operation that only some lanes may reach. Those are lifted as barriers are.
bool is_partial_shuffle(const Stmt& stmt);

/// Rewrites an If, For, While or Team that the threads of `team` all reach. `varies` tells what they may disagree on.
/// With `warps_too`, the barriers of warps are lifted as well. A Team's barriers become those of `team`.
Stmt lift_barriers(const Stmt& stmt, const Launch& launch, const Threads& team, const Dependence& varies,
                   bool warps_too = false);

/// Finds room for the shared memory in which lifted loops vote, if the rest was planned before.
Launch with_room_for_votes(Launch launch, const Target& target);

}  // namespace tegula
