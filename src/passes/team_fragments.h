// Fragments in a kernel whose threads work in teams.
#pragma once

#include "passes/context.h"

namespace tegula {

/// Gives each team its own copy of a fragment that teams only use apart, and makes the user's layout of a fragment
/// that one team has to itself count from that team's first thread.
Stmt give_fragments_to_teams(Launch launch, const Context& context);

/// Hands a fragment through shared memory to each team inside `stmt` that lacks some of its holders.
Stmt lend_to_teams(const Stmt& stmt, const Buffer& fragment, Report& report);

}  // namespace tegula
