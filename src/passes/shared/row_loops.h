#pragma once

#include "ir/stmt.h"

namespace tegula {

/// Whether `stmt` is a serial loop of one thread's own that steps along the last axis of a tensor or shared tile,
/// so that vectors might serve several of its rounds.
bool runs_along_rows(const Stmt& stmt);

}  // namespace tegula
