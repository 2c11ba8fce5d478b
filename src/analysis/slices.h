#pragma once

#include "ir/stmt.h"

namespace tegula {

/// Whether `region`, which the loop's body names, steps so far along some axis that no two rounds share an element.
bool moves_on(const Region& region, const For& loop);

}  // namespace tegula
