#pragma once

#include "ir/program.h"

namespace tegula::builder {

/// Refuses an access to a shared, fragment or local buffer that certainly happens and is outside it.
///
/// The launch is followed at the first and last value of each loop, block and thread index. Whatever depends on data
/// is left alone, so every error comes with values at which the kernel really goes wrong.
void refuse_witnessed_overruns(const Launch& launch);

}  // namespace tegula::builder
