// T.thread_return. The IR has no such statement: what follows one runs under the condition that it was not reached.
#pragma once

#include "builder/builder.h"

namespace tegula::builder {

/// The threads that get here do nothing more in this launch, except pass its barriers.
void thread_return(Builder& builder);
/// Ends the user's innermost block. If that is a branch whose first side returns, its second side stays open for the
/// remainder of the enclosing block, which so knows what the condition says of its threads and indices.
void close_block(Builder& builder);
/// Ends those remainders, before the block that they are in.
void close_remainders(Builder& builder);

}  // namespace tegula::builder
