#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Adds the MSL text and the entry points. Argument i is `[[buffer(i)]]`, scalars included. Assertions
/// report as runtime/metal/assertions.h says.
void emit_metal(const Program& program, const Target& target, Artifact& artifact);

}  // namespace tegula
