#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Adds CUDA C++ to a planned artifact: its `source`, and each launch's `entry` and `tensor_maps`.
///
/// The source needs no header. It is a device prelude, kKernelsMarker, and then kernels that reach the hardware only
/// through the prelude's namespace tg, so that the simulator can run them under a prelude of its own.
void emit_cuda(const Program& program, const Target& target, Artifact& artifact, bool line_directives);

}  // namespace tegula
