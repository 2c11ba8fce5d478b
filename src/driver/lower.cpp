#include "driver/lower.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "analysis/in_place.h"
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

/// Notes what a call may leave out or pass twice. That is judged on the user's program, so that it is the same for
/// every target.
void describe_uses(const Program& program, Clashes clashes, Artifact& artifact) {
  BufferSet named(program.workspaces.begin(), program.workspaces.end());
  std::set<const ExprNode*> needed;
  const auto need = [&](const Expr& expr) { walk(expr, [&](const Expr& part) { needed.insert(part.get()); }); };
  for (const Launch& launch : program.launches) {
    named.merge(buffers_in(launch.body));
    std::ranges::for_each(launch.grid, need);
    walk(block({block(launch.requirements), launch.body}), [&](const Stmt& stmt) {
      if (!stmt.is<Assume>()) visit_fields(stmt, {.expr = need});
    });
  }
  for (const Buffer& buffer : named) {
    std::ranges::for_each(buffer->shape, need);
    std::ranges::for_each(buffer->strides, need);
  }
  for (size_t index = 0; index < program.parameters.size(); ++index) {
    const Buffer& tensor = program.parameters[index].tensor;
    artifact.parameters[index].unused = tensor && !named.contains(tensor);
    artifact.parameters[index].clashes = std::move(clashes[index]);
  }
  for (size_t index = 0; index < program.symbols.size(); ++index) {
    artifact.symbols[index].unused = !needed.contains(program.symbols[index].get());
  }
}

}  // namespace

Target target_for(const Program& program, const Target& target) {
  const bool needs_fibers = target.blocks_are_tasks && std::ranges::any_of(program.launches, names_threads);
  return needs_fibers ? Target::host_fibers() : target;
}

Lowered lower(const Program& program, const Target& target, const Variant& variant, const PassObserver& observer,
              bool line_directives) {
  Lowered lowered{.target = target_for(program, target)};
  if (!program.options.allow_tf32) std::erase_if(lowered.target.units, std::mem_fn(&MatrixUnit::cuts_float32));
  Program rest = program;
  std::vector<Artifact::Requirement> requirements = take_requirements(rest);
  Clashes clashes = find_clashes(program);
  lowered.artifact = emit(run_pipeline(std::move(rest), clashes, lowered.target, variant, lowered.report, observer),
                          lowered.target, line_directives);
  lowered.artifact.requirements = std::move(requirements);
  describe_uses(program, std::move(clashes), lowered.artifact);
  lowered.report.launches.clear();
  for (const Artifact::Launch& launch : lowered.artifact.launches) {
    lowered.report.launches.push_back({.threads = launch.threads, .shared_bytes = launch.shared_bytes});
  }
  return lowered;
}

}  // namespace tegula
