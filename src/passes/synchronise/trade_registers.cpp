// Decides how many blocks of a kernel with a producer team share a processor, and moves the registers that the
// producer does not need to the consumers. Runs once the shared memory and the fragments' sizes are known.
#include <algorithm>

#include "ir/loops.h"
#include "ir/traits.h"
#include "ir/visit.h"
#include "passes/cost/resources.h"
#include "passes/shared/teams.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

/// An estimate, from the most demanding pipelined loop or copy from tensor memory.
int64_t registers_needed(const Stmt& consumer) {
  int64_t most = 0;
  walk(consumer, [&](const Stmt& stmt) {
    if (stmt.is<TensorCopy>() || is_pipelined(stmt)) most = std::max(most, array_registers(stmt));
  });
  return most + RegisterBudget::kConsumerScalars;
}

}  // namespace

Launch trade_registers(Launch launch, const Context& context) {
  const Target& target = context.target;
  if (launch.threads > target.max_threads) {
    throw UnsupportedError(launch.where, "the kernel has {} threads, but {} allows {}", launch.threads, target.name,
                           target.max_threads);
  }
  const auto budget = RegisterBudget::of(launch, target);
  if (!budget) return launch;
  const Stmt producer = team_with(launch.body, Team::Role::Producer);
  const Stmt consumer = team_with(launch.body, Team::Role::Consumer);
  const int64_t needed = registers_needed(consumer);
  const auto suffices = [&](int blocks) { return budget->after_trade(blocks, RegisterBudget::kComfortable) >= needed; };
  const int64_t room = blocks_in_shared_memory(launch.shared_bytes, target);
  auto blocks = static_cast<int>(
      std::min<int64_t>({RegisterBudget::kMostBlocks, room, target.max_processor_threads / launch.threads}));
  while (blocks > 1 && (!suffices(blocks) || budget->at_entry(blocks) < registers_to_issue(launch.body))) --blocks;
  launch.blocks_per_processor = blocks;

  // A producer that gathers holds many addresses, so it keeps what the consumers can spare.
  constexpr int kForGathering = 104;
  int wanted = any_of(producer, starts_loads) ? kForGathering : RegisterBudget::kComfortable;
  while (
      wanted > RegisterBudget::kComfortable &&
      (wanted > budget->at_entry(blocks) || budget->after_trade(blocks, wanted) < needed + 2 * RegisterBudget::kStep)) {
    wanted -= RegisterBudget::kStep;
  }
  const int taken = budget->after_trade(blocks, suffices(blocks) ? wanted : RegisterBudget::kFewest);
  if (taken <= budget->at_entry(blocks)) return launch;
  // What rounding leaves over goes to the producers.
  int kept = RegisterBudget::kFewest;
  while (kept < wanted && budget->after_trade(blocks, kept + RegisterBudget::kStep) >= taken)
    kept += RegisterBudget::kStep;
  launch.body = replace_team(launch.body, producer.with(&Team::registers, kept));
  launch.body = replace_team(launch.body, consumer.with(&Team::registers, taken));
  context.report.schedule.push_back({launch.where, "registers", text("{} for consumers, {} for producers", taken, kept),
                                     text("{} block{} on each processor", blocks, blocks == 1 ? "" : "s")});
  return launch;
}

}  // namespace tegula
