// Teams: finding them by their role, making them from the user's branches, and giving them their fragments.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// The team in the body of a launch that has this role; null if there is none.
Stmt team_with(const Stmt& body, Team::Role role);
/// The body with that team replaced.
Stmt replace_team(const Stmt& body, const Stmt& team);

/// Makes a Team of each side of a branch that one thread, or a range of whole warps, takes to pass data under phase
/// barriers or named ones.
Stmt find_signalling_teams(const Launch& launch, const Context& context);

/// Gives each team its own copy of a fragment that teams only use apart, and makes the user's layout of a fragment
/// that one team has to itself count from that team's first thread.
Stmt give_fragments_to_teams(const Launch& launch, const Context& context);

/// Hands a fragment through shared memory to each team inside `stmt` that lacks some of its holders.
Stmt lend_to_teams(const Stmt& stmt, const Buffer& fragment, Report& report);

}  // namespace tegula
