#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// The code and launch plan of a program that has been through `run_pipeline` for `target`.
/// With `line_directives`, CUDA text tells its compiler the user's files and lines.
Artifact emit(const Program& program, const Target& target, bool line_directives = false);

}  // namespace tegula
