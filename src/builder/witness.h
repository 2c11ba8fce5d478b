#pragma once

#include "builder/builder.h"

namespace tegula::builder {

/// Refuses an access to a shared, fragment or local buffer that certainly happens and is outside it. If that depends on
/// the call's sizes, the call is refused instead. A read of which nothing comes is no fault, and gives zero. A fragment
/// that a Parallel fills past its end grows to fit, if no tile operation works on it.
///
/// The launch is followed at the first and last value of each loop, block and thread index. Whatever depends on data
/// is left alone, so every error comes with values at which the kernel really goes wrong.
void settle_overruns(const Builder& builder, Launch& launch);

}  // namespace tegula::builder
