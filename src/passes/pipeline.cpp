#include "passes/pipeline.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "ir/traits.h"
#include "ir/verify.h"
#include "ir/visit.h"
#include "passes/cost/resources.h"
#include "passes/layouts/layouts.h"
#include "passes/lower/lower.h"
#include "passes/normalise/normalise.h"
#include "passes/normalise/realign_operands.h"
#include "passes/overlap/overlap.h"
#include "passes/schedule/schedule.h"
#include "passes/select/select.h"
#include "passes/shared/fold_clears.h"
#include "passes/synchronise/synchronise.h"
#include "passes/tasks/tasks.h"
#include "support/interrupt.h"

namespace tegula {
namespace {

struct NamedPass {
  std::string_view name;
  Pass* run;
};

/// Passes after which the exit rule of `phase` holds, and goes on holding. `src/ir/verify.cpp` has the rules.
struct Stage {
  Phase phase;
  std::vector<NamedPass> passes;
};

#define PASS(function) \
  NamedPass { #function, function }

// clang-format off
const std::vector<Stage> kForThreads{
    // First, so that no later phase needs a case for each way to write a loop or a reduction.
    {Phase::Normalise, {
        PASS(widen_quotients),
        PASS(count_spans),
        PASS(drop_product_waits),
        PASS(fit_launch),
        PASS(count_loops),
        PASS(find_remainders),
        PASS(mark_hashes),
        PASS(widen_gathers),
        PASS(skip_idle_stores),
        PASS(check_indices),
        PASS(check_tiles),
        PASS(clear_accumulators),
        PASS(fit_scales),
        PASS(pack_nibbles),
        PASS(gather_sums),
        PASS(split_pairs),
        PASS(use_fast_math),
        PASS(add_threads),
        PASS(fit_instructions),
        PASS(gather_lanes),
        PASS(fit_warps),
        PASS(lower_matrix_operations),
        PASS(fold_clears),
        PASS(expand_reductions),
        PASS(privatise_fragments),
        PASS(split_variables),
        PASS(spread_stores),
        PASS(normalise_loops),
        PASS(trace_gathers),
        PASS(adopt_views),
        PASS(find_copies),
        PASS(bypass_tiles),
        PASS(drop_threads),
        PASS(rotate_rows)}},
    // A unit dictates the placement of its operands, which decides how they can be copied.
    {Phase::Select, {
        PASS(place_in_tensor_memory),
        PASS(stage_operands),
        PASS(select_units),
        PASS(read_operands_directly),
        PASS(place_shared),
        PASS(spread_over_banks),
        PASS(feed_opaque_units),
        PASS(drop_staging)}},
    // Copies are still whole here, so they can be moved to another team or iteration.
    {Phase::Schedule, {
        PASS(group_loads),
        PASS(deepen_handovers),
        PASS(form_teams),
        PASS(store_in_bulk),
        PASS(prefetch),
        PASS(load_together),
        PASS(prefetch_in_registers)}},
    // It is now known which team runs each loop.
    {Phase::Layouts, {
        PASS(spell_copies),
        PASS(infer_layouts),
        PASS(combine_partials)}},
    // Overlapping costs registers, which only layouts can count.
    {Phase::Overlap, {
        PASS(skip_masks),
        PASS(fold_clears),
        PASS(order_issue),
        PASS(stage_stores),
        PASS(keep_in_tensor_memory),
        PASS(issue_apart),
        PASS(defer_stores),
        PASS(expand_stores),
        PASS(hold_in_matrices)}},
    // No statement moves after this, and no shared buffer is added.
    {Phase::Synchronise, {
        PASS(place_waits),
        PASS(plan_memory),
        PASS(plan_tensor_memory),
        PASS(trade_registers),
        PASS(place_barriers),
        PASS(widen_barriers),
        PASS(take_turns),
        PASS(signal_products),
        PASS(follow_trades)}},
    // Last, because it discards the tiles that every other phase reasons about.
    {Phase::Lower, {
        PASS(cheapen_casts),
        PASS(test_addresses),
        PASS(lower_tiles),
        PASS(draw_tickets),
        PASS(copy_words),
        PASS(pair_conversions),
        PASS(sink_products),
        PASS(follow_rows),
        PASS(order_blocks),
        PASS(place_accesses),
        PASS(simplify),
        PASS(unroll_loads),
        PASS(report_accesses),
        PASS(widen_indices),
        PASS(wrap_integers),
        PASS(hoist_divisions),
        PASS(cheapen_divisions)}},
};

/// One thread runs a whole block, so there is nothing to lay out or synchronise.
const std::vector<Stage> kForTasks{
    {Phase::Tasks, {
        PASS(widen_quotients),
        PASS(count_spans),
        PASS(fit_launch),
        PASS(find_remainders),
        PASS(mark_hashes),
        PASS(widen_gathers),
        PASS(skip_idle_stores),
        PASS(check_indices),
        PASS(check_tiles),
        PASS(clear_accumulators),
        PASS(fit_scales),
        PASS(pack_nibbles),
        PASS(split_pairs),
        PASS(use_fast_math),
        PASS(order_blocks),
        PASS(lower_tasks),
        PASS(prepare_inner_loops),
        PASS(place_accesses),
        PASS(simplify),
        PASS(widen_indices)}},
};
// clang-format on

/// One try at compiling a launch, with a program that holds only that launch.
struct Attempt {
  Program program;
  Report report;
  bool fits = true;  ///< If not, it stopped as soon as it knew that shared memory was short.

  const Launch& launch() const { return program.launches.front(); }
};

class Pipeline {
 public:
  Pipeline(const Target& target, const Clashes& clashes, const PassObserver& observer)
      : target_(target), clashes_(clashes), observer_(observer) {}

  void show(std::string_view pass, const Program& program, Phase done) const {
    if (observer_) observer_(pass, program);
    if (verifies_) verify(program, pass, done, target_.shared_bytes);
    allow_interrupt();
  }

  /// The number of stages is a hint: a launch that does not fit is compiled again within a tighter budget.
  Attempt compile(const Attempt& start) const {
    Budget budget;
    Attempt tried = attempt(start, budget);
    while (!tried.fits) {
      Attempt again = start;
      again.report.schedule.push_back(tighten(budget, tried.launch()));
      tried = attempt(std::move(again), budget);
    }
    return tried;
  }

 private:
  Attempt attempt(Attempt state, const Budget& budget) const {
    const Context context{state.program, target_, state.report, budget, clashes_};
    Launch& launch = state.program.launches.front();
    Phase done = Phase::Build;
    for (const Stage& stage : target_.blocks_are_tasks ? kForTasks : kForThreads) {
      for (const NamedPass& pass : stage.passes) {
        launch = pass.run(launch, context);
        state.fits = launch.shared_bytes <= target_.shared_bytes;
        if (!state.fits) return state;
        for (const Buffer& added : std::exchange(launch.workspaces, {})) state.program.workspaces.push_back(added);
        if (&pass == &stage.passes.back()) done = stage.phase;
        show(pass.name, state.program, done);
      }
    }
    return state;
  }

  /// Changes `budget` so that the launch will need less shared memory, and says how. Throws if nothing is left to try.
  Report::Entry tighten(Budget& budget, const Launch& launch) const {
    constexpr int64_t kLeastScratchBytes = 1024;
    int deepest = 0;
    walk(launch.body,
         [&](const Stmt& stmt) { deepest = std::max(deepest, stmt.is<For>() ? stmt.as<For>()->stages : 0); });
    if (const int stages = budget.slots(deepest) - 1; stages >= 0 && target_.has(CopyInstruction::Asynchronous)) {
      budget.stages = stages;
      return {launch.where, "stages", text("at most {}", stages), "no more fit in shared memory"};
    }
    const int64_t bytes = std::min(budget.most_scratch_bytes() / 4, target_.shared_bytes / 2);
    if (bytes < kLeastScratchBytes) throw out_of_shared_memory(launch, target_);
    budget.scratch_bytes = bytes;
    return {launch.where, "scratch", text("at most {} bytes", bytes), "shared memory is short"};
  }

  const Target& target_;
  const Clashes& clashes_;
  const PassObserver& observer_;
  bool verifies_ = std::getenv("TEGULA_VERIFY") != nullptr;  // NOLINT(concurrency-mt-unsafe)
};

/// Each launch after the first waits on the device for the one before, which hides part of the time to start it.
void chain(std::vector<Launch>& launches) {
  for (size_t index = 1; index < launches.size(); ++index) {
    if (!any_of(launches[index].body, waits_for_last_launch)) launches[index].waits_first = true;
  }
}

}  // namespace

Program run_pipeline(Program program, const Clashes& clashes, const Target& target, const Variant& variant,
                     Report& report, const PassObserver& observer) {
  const Pipeline pipeline(target, clashes, observer);
  pipeline.show("build", program, Phase::Build);
  program = assume_alignment(std::move(program), clashes, target, variant, report);
  program = realign_operands(std::move(program), target, report);
  Attempt state{std::move(program), report};
  std::vector<Launch> launches = std::exchange(state.program.launches, {});
  for (Launch& launch : launches) {
    state.program.launches = {launch};
    state = pipeline.compile(state);
    launch = state.launch();
  }
  if (target.overlaps_launches) chain(launches);
  state.program.launches = std::move(launches);
  report = std::move(state.report);
  std::ranges::stable_sort(report.skipped, std::greater(), &Report::Entry::bytes);
  return std::move(state.program);
}

}  // namespace tegula
