#pragma once

#include "driver/cache.h"

namespace tegula {

/// `compile(program)`. The device's compiler spends registers freely, though, and a few too many can halve the blocks
/// that a processor holds. If so, the program is compiled again for more blocks, and that is kept unless it spills.
Compiled with_most_blocks(const Program& program, const std::function<Compiled(const Program&)>& compile);

}  // namespace tegula
