#include "passes/pipeline.h"

#include <cstdlib>
#include <span>
#include <utility>

#include "ir/verify.h"
#include "ir/visit.h"
#include "passes/passes.h"
#include "support/interrupt.h"

namespace tegula {
namespace {

struct Pass {
  std::string_view name;
  Launch (*run)(Launch, const Context&);
};

#define PASS(function) \
  Pass { #function, function }

// clang-format off
const std::vector<Pass> kForTasks{
    PASS(mark_hashes),
    PASS(widen_gathers),
    PASS(use_fast_math),
    PASS(order_blocks),
    PASS(lower_tasks),
    PASS(prepare_inner_loops),
    PASS(place_accesses),
    PASS(simplify),
    PASS(widen_indices),
};

const std::vector<Pass> kForThreads{
    PASS(mark_hashes),
    PASS(widen_gathers),
    PASS(use_fast_math),
    PASS(add_threads),
    PASS(fit_warps),
    PASS(lower_matrix_operations),
    PASS(fold_clears),
    PASS(expand_reductions),
    PASS(split_variables),
    PASS(normalise_loops),
    PASS(stage_operands),
    PASS(select_units),
    PASS(read_operands_directly),
    PASS(place_shared),
    PASS(feed_opaque_units),
    PASS(drop_staging),
    PASS(form_teams),
    PASS(prefetch),
    PASS(prefetch_in_registers),
    PASS(spell_copies),
    PASS(infer_layouts),
    PASS(combine_partials),
    PASS(skip_masks),
    PASS(fold_clears),
    PASS(order_issue),
    PASS(stage_stores),
    PASS(defer_stores),
    PASS(hold_in_matrices),
    PASS(place_waits),
    PASS(plan_memory),
    PASS(trade_registers),
    PASS(place_barriers),
    PASS(widen_barriers),
    PASS(take_turns),
    PASS(cheapen_casts),
    PASS(lower_tiles),
    PASS(sink_products),
    PASS(order_blocks),
    PASS(place_accesses),
    PASS(simplify),
    PASS(widen_indices),
    PASS(wrap_integers),
};
// clang-format on

int deepest_pipeline(const Launch& launch) {
  int stages = 0;
  walk(launch.body, [&](const Stmt& stmt) { stages = std::max(stages, stmt.is<For>() ? stmt.as<For>()->stages : 0); });
  return stages;
}

/// Changes `context` so that the launch will need less shared memory, and says how. Empty if nothing is left to try.
std::optional<Report::Entry> economise(Context& context, const Launch& launch) {
  constexpr int64_t kLeastScratchBytes = 1024;
  const int stages = std::min(context.most_stages, deepest_pipeline(launch)) - 1;
  if (stages >= 0 && context.target.has(CopyInstruction::Asynchronous)) {
    context.most_stages = stages;
    return {{launch.where, "stages", text("at most {}", stages), "no more fit in shared memory"}};
  }
  context.most_scratch_bytes = std::min(context.most_scratch_bytes / 4, context.target.shared_bytes / 2);
  if (context.most_scratch_bytes < kLeastScratchBytes) return std::nullopt;
  return {{launch.where, "scratch", text("at most {} bytes", context.most_scratch_bytes), "shared memory is short"}};
}

}  // namespace

Program run_pipeline(Program program, const Target& target, Variant variant, Report& report,
                     const PassObserver& observer) {
  const bool verifies = std::getenv("TEGULA_VERIFY") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  const auto finish = [&](std::string_view stage, std::span<const Launch> changed) {
    if (observer) {
      Program shown = program;
      shown.launches.assign(changed.begin(), changed.end());
      observer(stage, shown);
    }
    if (verifies) verify(program, stage);
    allow_interrupt();
  };
  finish("build", program.launches);
  program = assume_alignment(std::move(program), target, variant);
  for (Launch& launch : program.launches) {
    const Launch written = launch;
    const Report so_far = report;
    const size_t workspaces = program.workspaces.size();
    // The number of stages is a hint: where the rings do not fit, the launch is compiled again with fewer.
    for (Context context{program, target, report};;) {
      try {
        for (const Pass& pass : target.blocks_are_tasks ? kForTasks : kForThreads) {
          launch = pass.run(launch, context);
          for (const Buffer& added : std::exchange(launch.workspaces, {})) program.workspaces.push_back(added);
          finish(pass.name, {&launch, 1});
        }
        break;
      } catch (const SharedMemoryExhausted& exhausted) {
        const std::optional<Report::Entry> saving = economise(context, launch);
        if (!saving) throw UnsupportedError(exhausted);
        launch = written;
        report = so_far;
        program.workspaces.resize(workspaces);
        report.schedule.push_back(*saving);
      }
    }
  }
  return program;
}

}  // namespace tegula
