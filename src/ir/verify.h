#pragma once

#include "ir/program.h"

namespace tegula {

/// Checks the rules that the IR's headers state: scoping, types, ranks and nesting. A breach is an internal error,
/// whose message names `stage` as its cause.
void verify(const Program& program, std::string_view stage);

}  // namespace tegula
