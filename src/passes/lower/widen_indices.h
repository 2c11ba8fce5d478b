#pragma once

#include "passes/context.h"

namespace tegula {

/// Where a tensor may be huge, makes the sums and products of data in its indices 64 bits wide. Runs before any guard
/// is made from an index, since a guard would not show that its data is one.
Launch widen_gathers(Launch launch, const Context& context);

}  // namespace tegula
