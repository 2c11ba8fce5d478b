// Rings: what the passes that run loads ahead, and those that schedule around them, have in common.
#pragma once

#include "analysis/dependence.h"
#include "ir/visit.h"
#include "passes/shared/context.h"

namespace tegula {

class Liveness;

/// A statement of a sequence that overwrites a shared tile, whose contents only the statements after it there read.
/// Each run of it can therefore have a slot of its own.
struct TileLoad {
  Buffer tile;
  size_t position;
  size_t first_use;
  size_t last_use;
};

/// A statement that fills a tile of this size ahead of its use.
struct EarlyLoad {
  Stmt stmt;
  int64_t bytes;
};

/// Whether this Copy, Fill or Parallel only sets shared memory to elements of a tensor, or to constants.
bool is_plain_load(const Stmt& stmt);
/// Whether `stmt` does nothing but that, bind names, and branch or loop around such statements.
bool only_loads(const Stmt& stmt);
/// What a plain load moves, if it moves aligned words as an asynchronous copy must; else 0.
int64_t asynchronous_bytes(const Stmt& load, Facts facts);
/// `stmt` with each of its plain loads as a Parallel whose copies may be asynchronous.
Stmt as_asynchronous(const Stmt& stmt);

/// The loads among those statements of `sequence` that are eligible. It is a part of the body that `liveness` knows.
std::map<size_t, TileLoad> find_rings(const Stmts& sequence, const Liveness& liveness,
                                      const std::function<bool(const Stmt&)>& is_eligible);

/// What may differ if it is computed an iteration early, because it reads what the loop may write.
Dependence changed_by(const For& loop);

/// Whether the same threads may make one iteration's loads during an earlier one.
bool can_load_ahead(const For& loop);

/// A copy of the user's that joins Queue::Stores.
inline bool is_bulk_store(const Stmt& stmt) { return stmt.is<BulkCopy>() && !stmt.as<BulkCopy>()->barrier; }
inline bool is_step(const Stmt& stmt, RingStep::Kind kind) {
  return stmt.is<RingStep>() && stmt.as<RingStep>()->kind == kind;
}
inline int64_t slots_of(const RingStep& step) { return step.tiles.front()->shape[0]->integer; }
/// Whether every thread of the producer team takes part in filling the ring, and not just one.
inline bool is_filled_by_team(const Buffer& barriers) { return barriers->arrivals.front() > 1; }
/// One that joins Queue::Matrix.
inline bool is_asynchronous_gemm(const Stmt& stmt) {
  return stmt.is<Gemm>() && stmt.as<Gemm>()->unit->asynchronous && !stmt.as<Gemm>()->signalled;
}

/// A buffer with `slots` copies of `tile` along a new first axis.
Buffer make_ring(const Buffer& tile, int slots);
/// Its barriers, with the arrivals that fill a slot and those that free it.
Buffer make_ring_barriers(const std::string& name, int slots, int fillers, int readers, const SourceLocation& where);
/// A step's place in a ring, which starts just before the first slot. Adds what makes it to `set_up`.
Buffer make_cursor(const std::string& name, int slots, Stmts& set_up, const SourceLocation& where);
/// Makes `stmt` use one slot of a ring instead of each tile that has one in `rings`.
Stmt in_slot(const Stmt& stmt, const BufferMap& rings, const Expr& slot);

/// What only the consumers can know of `body`, which is theirs to run.
Dependence on_consumers_own(const Launch& launch, const Stmt& body, const Context& context);
/// Whether another team can repeat this statement, to follow the consumers' control flow.
bool is_common_scalar_work(const Stmt& stmt, const Dependence& on_consumers);

/// A piece of a program as those who load run it, and as those who compute run it.
struct Slices {
  Stmt producer;
  Stmt consumer;
};

/// The slices of an If, For or While, given those of its parts. The producer's is empty if it has nothing to do there.
Slices slice_control(const Stmt& stmt, const Facts& facts,
                     const std::function<Slices(const Stmt&, const Facts&)>& slice);

}  // namespace tegula
