// What the threads of a warp or a team decide together.
#pragma once

#include "builder/builder.h"

namespace tegula::builder {

// Only the lanes in `mask`, an integer with a bit for each, need take part. All results but the last are UInt32.

/// Whether some lanes may be missing.
bool is_partial(const Expr& mask, const SourceLocation& where);
/// A bit for each lane in which `condition` holds.
Expr ballot(Builder& builder, const Expr& condition, const Expr& mask);
/// A bit for each lane that runs this statement.
Expr active_lanes(Builder& builder);
/// A bit for each lane whose `value` has the same bits as this one's.
Expr matching_lanes(Builder& builder, const Expr& value, const Expr& mask);
/// `mask` if all its lanes have the same bits in `value`, and otherwise 0.
Expr lanes_if_equal(Builder& builder, const Expr& value, const Expr& mask);
/// A barrier for the lanes in `mask`.
void synchronize_lanes(Builder& builder, const Expr& mask);
/// A barrier of the team that gives, as an Int32, the number of its threads in which `condition` holds.
Expr count_threads(Builder& builder, const Expr& condition);

}  // namespace tegula::builder
