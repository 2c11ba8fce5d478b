#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// The layout of a loop that nothing else decides: neighbouring threads take neighbouring vectors of its memory
/// accesses.
Layout default_layout(const Parallel& loop, const Threads& team);

}  // namespace tegula
