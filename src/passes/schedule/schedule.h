// The phase that makes loads run ahead of the work that needs them.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass group_loads;
Pass deepen_handovers;
Pass form_teams;
Pass prefetch;
Pass load_together;
Pass store_in_bulk;
Pass prefetch_in_registers;

}  // namespace tegula
