// The phase that divides shared memory and registers, and makes threads wait wherever they must.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass place_waits;
Pass plan_memory;
Pass plan_tensor_memory;
Pass trade_registers;
Pass place_barriers;
Pass widen_barriers;
Pass take_turns;
Pass signal_products;
Pass follow_trades;

}  // namespace tegula
