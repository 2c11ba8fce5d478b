#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// The layout of a loop that nothing else decides: neighbouring threads take neighbouring vectors of its memory
/// accesses.
Layout default_layout(const Parallel& loop, const Threads& team);
/// The axis along which they do so.
int sweep_axis(const Parallel& loop);

}  // namespace tegula
