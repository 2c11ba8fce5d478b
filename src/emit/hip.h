#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Adds HIP C++ to a planned artifact, as `emit_cuda` adds CUDA. The source needs no header. It needs AMD's device
/// library, and the options in runtime/hip/hiprtc.cpp.
void emit_hip(const Program& program, const Target& target, Artifact& artifact, bool line_directives);

}  // namespace tegula
