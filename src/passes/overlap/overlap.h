// The phase that moves arithmetic and stores into the shadow of the matrix unit.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass skip_masks;
Pass order_issue;
Pass stage_stores;
Pass keep_in_tensor_memory;
Pass issue_apart;
Pass defer_stores;
Pass expand_stores;
Pass hold_in_matrices;

}  // namespace tegula
