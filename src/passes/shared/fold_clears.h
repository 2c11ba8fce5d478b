#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// A pass of two phases, `normalise` and `overlap`.
Pass fold_clears;

}  // namespace tegula
