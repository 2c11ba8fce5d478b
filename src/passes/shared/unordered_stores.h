// When a tensor may be written by bulk stores and bulk sums, which land late and in no order.
#pragma once

#include "analysis/effects.h"
#include "passes/shared/context.h"

namespace tegula {

/// The region that a loop of two axes stores to, if its rows and columns are the loop's own.
std::optional<Region> stored_region(const Parallel& loop, const Element& to, const Facts& facts, const Launch& launch);

/// Whether no other access of the block, nor this one again, touches the same elements.
bool is_only_access(const Region& region, const Site& site, const std::vector<Access>& of_tensor);

/// Whether it adds a float32 atomically, with no order and no use of the old value.
bool is_plain_sum(const Stmt& stmt);

/// Sums may land in any order if the launch does nothing else to their tensor, and tells no other block of them.
bool is_only_added_to(const Buffer& tensor, const Stmt& body);

}  // namespace tegula
