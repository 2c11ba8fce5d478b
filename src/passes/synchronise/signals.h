// How the threads of a block order themselves without a barrier of their team: by phase barriers, named
// barriers and atomic flags.
#pragma once

#include <algorithm>

#include "analysis/dependence.h"
#include "ir/visit.h"

namespace tegula {

/// What signals go through, each named by a number.
using Channels = std::set<int64_t>;

inline bool meet(const Channels& a, const Channels& b) {
  return std::ranges::any_of(a, [&](int64_t channel) { return b.contains(channel); });
}

struct Signals {
  Channels sent;
  Channels awaited;
  Channels awaited_apart;  ///< By some threads, while the rest of the team goes on.
};

/// Those of `stmt` and all statements in it.
Signals signals_in(const Stmt& stmt, const Dependence& on_thread);
/// Whether `stmt` itself is a wait for a signal, such as a loop that polls a flag.
bool awaits_signal(const Stmt& stmt);
/// Whether `stmt` itself sends or awaits one.
bool takes_part_in_signal(const Stmt& stmt);

}  // namespace tegula
