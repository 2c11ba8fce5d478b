// The phase that turns a block into loops for one thread of the host.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass lower_tasks;
Pass prepare_inner_loops;

}  // namespace tegula
