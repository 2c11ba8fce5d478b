#include "driver/lower.h"

#include <algorithm>

#include "analysis/effects.h"
#include "emit/emit.h"

namespace tegula {

Target target_for(const Program& program, const Target& target) {
  const bool needs_fibers = target.blocks_are_tasks && std::ranges::any_of(program.launches, names_threads);
  return needs_fibers ? Target::host_fibers() : target;
}

Lowered lower(const Program& program, const Target& target, Variant variant, const PassObserver& observer) {
  Lowered lowered{.target = target_for(program, target)};
  lowered.artifact = emit(run_pipeline(program, lowered.target, variant, lowered.report, observer), lowered.target);
  lowered.report.launches.clear();
  for (const Artifact::Launch& launch : lowered.artifact.launches) {
    lowered.report.launches.push_back({.threads = launch.threads, .shared_bytes = launch.shared_bytes});
  }
  return lowered;
}

}  // namespace tegula
