#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// Adds host C++ to a planned artifact, with each launch's entry and the scratch memory it needs as `shared_bytes`.
///
///   extern "C" const char* ENTRY(const uint64_t* words, int64_t first_block, int64_t last_block, void* scratch)
///
/// runs the blocks from `first_block` up to but not including `last_block`. `words` is Call::words, and `scratch` is
/// aligned to 128 bytes. It returns null, or the message of an Assert that failed.
void emit_cpu(const Program& program, const Target& target, Artifact& artifact);

}  // namespace tegula
