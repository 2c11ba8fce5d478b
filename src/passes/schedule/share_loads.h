// Two neighbouring blocks that load the same tiles can make a cluster, in which each loads half of those for both.
#pragma once

#include "passes/shared/context.h"
#include "passes/shared/rings.h"

namespace tegula {

/// The axis of the grid along which neighbours could share the most bytes, and which of the loads those are.
struct Sharing {
  size_t axis;
  std::vector<bool> is_shared;
};

/// Empty unless the target gains by it, and two such neighbours always make the same number of loads.
std::optional<Sharing> find_sharing(const Launch& launch, const std::vector<EarlyLoad>& loads, const Context& context);

/// Pairs the blocks along `axis`. A slot of a ring that both fill is free once the consumers of both have released it.
void share_loads(Launch& launch, Slices& slices, size_t axis);

}  // namespace tegula
