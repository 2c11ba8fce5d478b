#pragma once

#include "ir/program.h"
#include "ir/traits.h"

namespace tegula {

/// Checks the rules that the IR's headers state (scoping, types, ranks and nesting), and the exit rule of every phase
/// up to `done`. A breach is an internal error, whose message names `stage` as its cause.
void verify(const Program& program, std::string_view stage, Phase done = Phase::Build,
            int64_t shared_bytes = INT64_MAX);

}  // namespace tegula
