#include "driver/lower.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "emit/emit.h"
#include "emit/plan.h"

namespace tegula {
namespace {

/// The launches' requirements as formulas. The kernel itself asserts one that no formula can express.
std::vector<Artifact::Requirement> take_requirements(Program& program) {
  std::vector<Artifact::Requirement> requirements;
  for (Launch& launch : program.launches) {
    for (const Stmt& stmt : std::exchange(launch.requirements, {})) {
      const Assert& check = *stmt.as<Assert>();
      try {
        requirements.push_back({formula_of(check.condition, program), check.message});
      } catch (const UnsupportedError&) {
        launch.body = block({stmt, launch.body});
      }
    }
  }
  return requirements;
}

}  // namespace

Target target_for(const Program& program, const Target& target) {
  const bool needs_fibers = target.blocks_are_tasks && std::ranges::any_of(program.launches, names_threads);
  return needs_fibers ? Target::host_fibers() : target;
}

Lowered lower(const Program& program, const Target& target, Variant variant, const PassObserver& observer) {
  Lowered lowered{.target = target_for(program, target)};
  Program rest = program;
  std::vector<Artifact::Requirement> requirements = take_requirements(rest);
  lowered.artifact =
      emit(run_pipeline(std::move(rest), lowered.target, variant, lowered.report, observer), lowered.target);
  lowered.artifact.requirements = std::move(requirements);
  lowered.report.launches.clear();
  for (const Artifact::Launch& launch : lowered.artifact.launches) {
    lowered.report.launches.push_back({.threads = launch.threads, .shared_bytes = launch.shared_bytes});
  }
  return lowered;
}

}  // namespace tegula
