// Accesses to shared and global memory, as far as barriers care about them.
#pragma once

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "passes/shared/context.h"
#include "passes/synchronise/footprint.h"

namespace tegula {

/// Where an access lies on one axis: within `offsets` of a value that all threads agree on. Null for anywhere.
struct Span {
  Expr base;
  Interval offsets;
};

struct Touch {
  Access::Kind kind;
  Buffer buffer;
  std::vector<Interval> box;  ///< Empty for "anywhere".
  Threads team;
  Threads threads;  ///< The range of the team that holds all who may make it.
  bool by_tile_operation;
  std::shared_ptr<const Footprint> footprint;
  SourceLocation where;
  int64_t end = 0;                            ///< Where the storage of a shared buffer stops.
  std::optional<Atomic::Kind> commutes_with;  ///< Set in an atomic whose order among those of its kind is not seen.
  /// Set in a store to a place that each thread takes from data of its own: that statement.
  const void* scatters = nullptr;
  /// A barrier of its warp surely stands between it and the edge of the code that it sums up.
  bool behind_warp_barrier = false;
  bool behind_signal = false;  ///< Code that sends or awaits a signal has followed it.
  /// An asynchronous write is two touches: earlier accesses must precede its start, and later ones follow its end.
  enum class Part : uint8_t { Whole, Start, End } part = Part::Whole;
  std::vector<Span> spans;    ///< One for each axis, or none.
  bool is_bulk_load = false;  ///< No barrier of a team can order two of these.
  BufferSet passed_alike;     ///< Set in a store: the inputs whose memory it writes in a call that works in place.
  Stmt owning_loop;           ///< The Parallel around it, if each iteration of that has one thread.
};

using Touches = std::vector<Touch>;

inline void append(Touches& touches, const Touches& more) { touches.insert(touches.end(), more.begin(), more.end()); }

/// Which threads must meet between the two. Reach::Thread if none need to.
Reach conflict(const Touch& earlier, const Touch& later, int warp_size);

/// The same touches, made by any earlier round of this For or While.
Touches in_earlier_round(Touches touches, const Stmt& loop);
/// Fewer touches that conflict with all that these do: those that differ only in their places become one.
Touches coarsened(const Touches& touches);

/// Who runs a statement, and what they know.
struct Scene {
  Facts facts;
  Threads team;
  ThreadList active;   ///< Those of the team that may get here.
  bool apart = false;  ///< They came here by control flow that they take separately.
  Exprs axes;          ///< Those of the Parallel around it, and the variables of the loops in that.

  /// The least range that holds the active threads.
  Threads range() const;
  /// The scene in which all of `team` runs.
  static Scene of(const Threads& team, const Facts& facts);
};

class TouchFinder {
 public:
  TouchFinder(const Launch& launch, const Context& context)
      : launch_(launch), context_(context), on_thread_(Dependence::on_thread(launch)) {}

  const Dependence& on_thread() const { return on_thread_; }
  /// Whether threads take this branch or loop separately.
  bool is_steered(const Stmt& stmt) const { return on_thread_.steers(stmt) || added_.contains(stmt.id()); }
  /// Adds a branch that the launch did not have.
  void count_as_steered(const Stmt& branch) { added_.emplace(branch.id(), branch); }
  /// Those of `stmt` itself.
  Touches own(const Stmt& stmt, const Scene& scene, bool by_tile_operation = false) const;
  /// Those of `stmt` and all statements in it.
  Touches all(const Stmt& stmt, const Scene& scene, bool by_tile_operation = false) const;
  /// Rebuilds `stmt` from `change(child, its scene)` of each statement directly inside it.
  Stmt map_inside(const Stmt& stmt, const Scene& scene,
                  const std::function<Stmt(const Stmt&, const Scene&)>& change) const;

 private:
  Span span_of(const Expr& start, int64_t extent, const Scene& scene) const;
  bool takes_own_data(const Expr& index) const;

  const Launch& launch_;
  const Context& context_;
  Dependence on_thread_;
  std::map<const void*, Stmt> added_;
};

}  // namespace tegula
