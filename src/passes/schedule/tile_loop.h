#pragma once

#include "passes/schedule/choose_schedule.h"
#include "passes/shared/rings.h"

namespace tegula {

/// The order in which the blocks that run together load the fewest distinct bytes. A panel of h blocks along y by w
/// along x loads h times the tiles that depend only on y, and w times those that depend only on x.
Launch::Order cache_friendly_order(const Launch& launch, const std::vector<EarlyLoad>& loads, const Target& target);

/// Whether a Copy reads a tensor too large to stay in the cache, of which no two blocks read the same part.
bool is_streamed(const Launch& launch, const Stmt& copy, const Target& target);

/// If the schedule says so, makes the launch persistent, by wrapping both slices of its body in a loop over the blocks
/// of the grid, unless blocks wait for each other or differ in their work in a way that pairing cannot even out.
/// `loads` decide the order of the blocks.
void loop_over_blocks(Launch& launch, Slices& slices, const std::vector<EarlyLoad>& loads, const Schedule& schedule,
                      const Context& context);

}  // namespace tegula
