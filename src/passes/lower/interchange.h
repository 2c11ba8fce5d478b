#pragma once

#include "ir/visit.h"
#include "passes/lower/vectorise.h"

namespace tegula {

/// As `vectorise`, for a loop whose iterations are independent. Serial loops in its body that touch memory go outside
/// the loop over slots, where that is legal. `scratch` has the Local buffers from outside the loop that each iteration
/// sets before it reads them, and that nothing reads afterwards.
Stmt over_slots(const ThreadLoop& loop, const BufferSet& scratch, const Facts& facts, const Target& target,
                std::vector<std::string>& methods);

}  // namespace tegula
