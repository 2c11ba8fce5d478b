// The phase that gives each GEMM a matrix unit, and puts its operands where that unit can read them.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass place_in_tensor_memory;
Pass stage_operands;
Pass select_units;
Pass read_operands_directly;
Pass place_shared;
Pass spread_over_banks;
Pass feed_opaque_units;
Pass drop_staging;

}  // namespace tegula
