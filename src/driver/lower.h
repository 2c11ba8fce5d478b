#pragma once

#include <string>

#include "passes/pipeline.h"
#include "support/artifact.h"

namespace tegula {

/// A program as source text and a launch plan.
struct Lowered {
  Target target;
  Artifact artifact;
  Report report;
};

/// The target asked for, except that where blocks are tasks, a program that names its threads gets Target::host_fibers.
Target target_for(const Program& program, const Target& target);

/// Runs the passes and the emitter for `target_for`; opens no device and runs no other compiler.
Lowered lower(const Program& program, const Target& target, const Variant& variant = {},
              const PassObserver& observer = {}, bool line_directives = false);

}  // namespace tegula
