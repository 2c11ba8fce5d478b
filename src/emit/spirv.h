#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Fills in the artifact's SPIR-V module, which has an entry point for each launch, and its listing.
void emit_spirv(const Program& program, const Target& target, Artifact& artifact);

}  // namespace tegula
