#include "ir/traits.h"

#include "ir/dispatch.h"
#include "ir/visit.h"
#include "target/target.h"

namespace tegula {
namespace table {

// There is one overload for each node and no default, so a new node does not compile until it has a line here.
using Step = Traits::Step;

Traits of(const Block&) { return {}; }
Traits of(const Let&) { return {}; }
Traits of(const Allocate&) { return {}; }
Traits of(const Store&) { return {}; }
Traits of(const If&) { return {}; }
Traits of(const For& loop) { return {.step = loop.asynchronous ? Step::Joins : Step::None}; }
Traits of(const Jump&) { return {}; }
Traits of(const Assume&) { return {}; }
Traits of(const Print&) { return {.observable = true}; }
Traits of(const Assert&) { return {.observable = true}; }
Traits of(const Shuffle&) { return {.names_threads = true, .waits_for = Peers::Warp}; }

/// Any atomic in it may be a spin on a flag.
Traits of(const While& loop) { return {.waits_for = contains<Atomic>(loop.body) ? Peers::OtherBlocks : Peers::None}; }

Traits of(const Atomic& atomic) {
  const bool is_ordered = atomic.order != MemoryOrder::Relaxed;
  const bool acquires = atomic.kind == Atomic::Kind::Load || (is_ordered && atomic.order != MemoryOrder::Release);
  const bool releases = is_ordered && atomic.order != MemoryOrder::Acquire;
  return {.waits_for = acquires ? Peers::OtherBlocks : Peers::None,
          .signals = releases ? Peers::OtherBlocks : Peers::None,
          .observable = true};
}

/// One that reaches out may hold a barrier, a fence or an atomic.
Traits of(const Foreign& call) {
  if (!call.reaches_out()) return {};
  return {.names_threads = true, .waits_for = Peers::OtherTeams, .signals = Peers::OtherBlocks, .observable = true};
}

Traits of(const Reduce&) { return {.collective = true, .removed_by = Phase::Normalise}; }
Traits of(const Scan&) { return {.collective = true, .removed_by = Phase::Normalise}; }
Traits of(const Copy&) { return {.collective = true, .removed_by = Phase::Layouts}; }
Traits of(const Fill&) { return {.collective = true, .removed_by = Phase::Layouts}; }
Traits of(const Combine&) { return {.collective = true, .removed_by = Phase::Layouts}; }
Traits of(const Update&) { return {.removed_by = Phase::Lower}; }

Traits of(const Parallel& loop) {
  return {.collective = true, .step = loop.asynchronous ? Step::Joins : Step::None, .removed_by = Phase::Lower};
}

Traits of(const BulkCopy& copy) {
  return {.collective = true,
          .step = copy.barrier ? Step::None : Step::Joins,
          .queue = Queue::Stores,
          .removed_by = Phase::Lower};
}

Traits of(const Gemm& gemm) {
  const bool joins = gemm.unit ? gemm.unit->asynchronous && !gemm.signalled : gemm.user_waits;
  return {.collective = true,
          .names_threads = gemm.paired || (gemm.signalled && !gemm.scales.empty()),
          .step = joins ? Step::Joins : Step::None,
          .queue = Queue::Matrix,
          .removed_by = Phase::Lower};
}

Traits of(const TensorCopy&) { return {.collective = true, .removed_by = Phase::Lower}; }
Traits of(const TensorSpread&) { return {.collective = true, .names_threads = true}; }
Traits of(const StagedStore&) {
  return {.collective = true,
          .waits_for = Peers::Warp,
          .signals = Peers::Warp,
          .step = Step::Drains,
          .queue = Queue::Stores,
          .removed_by = Phase::Overlap};
}

Traits of(const Team&) { return {.collective = true, .names_threads = true}; }

Traits of(const Barrier& barrier) {
  if (barrier.owner == Barrier::Owner::User) {
    return {.names_threads = true,
            .waits_for = barrier.waits ? Peers::OtherTeams : Peers::None,
            .signals = Peers::OtherTeams};
  }
  const Peers peers = barrier.span == Barrier::Span::Warp   ? Peers::Warp
                      : barrier.span == Barrier::Span::Team ? Peers::Team
                                                            : Peers::OtherBlocks;
  return {.collective = peers != Peers::Warp,
          .names_threads = peers == Peers::OtherBlocks,
          .waits_for = barrier.waits ? peers : Peers::None,
          .signals = peers};
}

Traits of(const Arrive& arrival) {
  return {.collective = arrival.after_products, .names_threads = true, .signals = Peers::OtherTeams};
}

Traits of(const AwaitPhase& await) {
  return {.names_threads = true, .waits_for = await.repeats_await ? Peers::Ring : Peers::OtherTeams};
}

Traits of(const RingStep& step) {
  const bool releases = step.kind == RingStep::Kind::Release;
  return {.collective = true,
          .waits_for = releases ? Peers::None : Peers::Ring,
          .signals = releases ? Peers::Ring : Peers::None,
          .removed_by = Phase::Lower};
}

Traits of(const GridDependency& step) {
  return {.waits_for = step.kind == GridDependency::Kind::Wait ? Peers::OtherBlocks : Peers::None, .observable = true};
}

Traits of(const ClusterStep& step) {
  const bool waits = step.kind == ClusterStep::Kind::Wait;
  return {.names_threads = true,
          .waits_for = waits ? Peers::OtherBlocks : Peers::None,
          .signals = waits ? Peers::None : Peers::OtherBlocks,
          .observable = true};
}

Traits of(const Send&) { return {.names_threads = true, .observable = true}; }

Traits of(const Commit& commit) { return {.step = Step::Commits, .queue = commit.queue}; }
Traits of(const Wait& wait) { return {.step = Step::Drains, .queue = wait.queue}; }
Traits of(const Fence&) { return {}; }

Traits of(const Move& move) {
  return {.names_threads = !move.from.placed || !move.to.placed,
          .step = move.instruction == CopyInstruction::Asynchronous ? Step::Joins : Step::None,
          .observable = move.adds};
}

Traits of(const BulkMove& move) { return {.step = move.barrier ? Step::None : Step::Joins, .queue = Queue::Stores}; }
Traits of(const TensorMove&) { return {.names_threads = true}; }
Traits of(const FreeTensors&) { return {.names_threads = true, .observable = true}; }
Traits of(const MatrixFill&) { return {.names_threads = true}; }
Traits of(const MatrixLoad&) { return {.names_threads = true}; }
Traits of(const MatrixStore&) { return {.names_threads = true}; }

Traits of(const MatrixMultiply& product) {
  const bool joins = product.unit && product.unit->asynchronous;
  return {.names_threads = true, .step = joins ? Step::Joins : Step::None, .queue = Queue::Matrix};
}

}  // namespace table

Traits traits_of(const Stmt& stmt) {
  Traits traits;
  dispatch(stmt, [&](const auto& node) { traits = table::of(node); });
  return traits;
}

bool is_collective(const Stmt& stmt) {
  return any_of(stmt, [](const Stmt& inner) { return traits_of(inner).collective; });
}

bool orders_memory(const Stmt& stmt) {
  const Traits traits = traits_of(stmt);
  return traits.signals != Peers::None || traits.waits_for > Peers::Warp;
}

bool waits_for_last_launch(const Stmt& stmt) {
  return stmt.is<GridDependency>() && stmt.as<GridDependency>()->kind == GridDependency::Kind::Wait;
}

bool reaches_other_blocks(const Stmt& stmt) {
  if (const auto* arrival = stmt.as<Arrive>()) return arrival->block || arrival->paired;
  if (const auto* gemm = stmt.as<Gemm>()) return gemm->paired;
  if (const auto* free = stmt.as<FreeTensors>()) return free->paired;
  if (const auto* copy = stmt.as<BulkCopy>()) return copy->receivers != 0;
  return stmt.is<Send>() || (stmt.is<BulkMove>() && stmt.as<BulkMove>()->receivers != 0);
}

bool waits_for_others(const Stmt& stmt) { return traits_of(stmt).waits_for >= Peers::OtherTeams; }

bool waits_for_team(const Stmt& stmt) { return traits_of(stmt).waits_for == Peers::OtherTeams; }

bool signals_team(const Stmt& stmt) { return traits_of(stmt).signals == Peers::OtherTeams; }

bool starts_loads(const Stmt& stmt) {
  const Traits traits = traits_of(stmt);
  return traits.step == Traits::Step::Joins && traits.queue == Queue::Loads;
}

}  // namespace tegula
