#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// The code and launch plan of a program that has been through `run_pipeline` for `target`.
Artifact emit(const Program& program, const Target& target);

}  // namespace tegula
