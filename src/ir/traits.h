// What each kind of statement does besides reading and writing memory, which `analysis/effects.h` describes.
// A pass that moves, repeats or drops statements asks about these, and keeps no list of its own.
#pragma once

#include "ir/stmt.h"

namespace tegula {

/// The phases of the pipeline, in order. A block that is a task of the host goes from Build straight to Tasks.
enum class Phase : uint8_t { Build, Normalise, Select, Schedule, Layouts, Overlap, Synchronise, Lower, Tasks };

/// Other threads, from the nearest to the farthest.
enum class Peers : uint8_t {
  None,
  Warp,
  Ring,  ///< The other side of a ring. The statement's accesses name all the data that passes between the two.
  Team,
  OtherTeams,
  OtherBlocks,
};

/// The traits of a statement itself, and not of those inside it.
struct Traits {
  enum class Step : uint8_t { None, Joins, Commits, Drains };

  bool collective = false;        ///< The whole team runs it together.
  bool names_threads = false;     ///< It can tell threads apart.
  Peers waits_for = Peers::None;  ///< It may block on them, and later accesses may rely on what they did.
  Peers signals = Peers::None;    ///< They may take it to mean that this thread's earlier accesses are done.
  Step step = Step::None;         ///< What it may do to `queue`.
  Queue queue = Queue::Loads;
  bool observable = false;          ///< It must not be repeated, dropped or reordered.
  std::optional<Phase> removed_by;  ///< Empty if it reaches the emitters.
};

Traits traits_of(const Stmt& stmt);

/// Whether `stmt` is, or holds, something that the threads of a team must all reach: a tile operation or a barrier.
bool is_collective(const Stmt& stmt);

// These ask about the statement itself. Pass them to `any_of` to ask about those inside it too.

/// Whether other threads may take it as a sign that earlier accesses are done, or later ones not begun.
bool orders_memory(const Stmt& stmt);
/// Whether it may wait for data from another team or block, which no load must then overtake.
bool waits_for_others(const Stmt& stmt);
/// Whether it waits for, or signals to, another team of the block: by a phase barrier or a named one of the user's.
bool waits_for_team(const Stmt& stmt);
bool signals_team(const Stmt& stmt);
/// Whether its copies from global to shared memory may join Queue::Loads.
bool starts_loads(const Stmt& stmt);
/// Whether it touches the shared memory of another block of its cluster.
bool reaches_other_blocks(const Stmt& stmt);
bool waits_for_last_launch(const Stmt& stmt);
inline bool is_observable(const Stmt& stmt) { return traits_of(stmt).observable; }

}  // namespace tegula
