// What T.sync_threads() means in a program that says that it places its own barriers.
#pragma once

#include "ir/program.h"

namespace tegula::builder {

/// The key of a team's barrier for which the user gave a count of threads, and which so can only be the team's.
constexpr int kCountedKey = 1;

/// Where every thread of a block comes to a T.sync_threads() of some team, those become one barrier of the whole block,
/// as CUDA's `__syncthreads` in different branches is.
Program join_team_barriers(Program program);

}  // namespace tegula::builder
