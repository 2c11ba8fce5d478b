#include "driver/lower.h"

#include <algorithm>

#include "analysis/effects.h"
#include "emit/emit.h"
#include "emit/plan.h"

namespace tegula {
namespace {

/// Takes out the assertions that the builder put at the head of each launch, which have no line, for the call to check.
/// One that no formula can express stays.
std::vector<Artifact::Requirement> take_requirements(Program& program) {
  std::vector<Artifact::Requirement> requirements;
  for (Launch& launch : program.launches) {
    if (!launch.body) continue;
    Stmts body = statements_of(launch.body);
    for (Stmt& stmt : body) {
      const auto* check = stmt.as<Assert>();
      if (!check || stmt.where()) break;
      try {
        requirements.push_back({formula_of(check->condition, program), check->message});
        stmt = {};
      } catch (const UnsupportedError&) {
        stmt = {*check, launch.where};
      }
    }
    launch.body = block(body);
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
