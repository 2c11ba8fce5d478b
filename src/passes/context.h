#pragma once

#include "analysis/facts.h"
#include "ir/program.h"
#include "support/report.h"
#include "target/target.h"

namespace tegula {

/// A range of a block's threads.
struct Threads {
  int first = 0;
  int count = 0;

  bool contains(const Threads& other) const {
    return other.first >= first && other.first + other.count <= first + count;
  }
  bool are_whole(int group) const { return first % group == 0 && count % group == 0; }
  auto operator<=>(const Threads&) const = default;
};

inline Threads threads_of(const Layout& layout) { return {layout.first_thread(), layout.threads()}; }

/// Where a statement stands.
struct Site {
  Facts facts;
  Threads team;
  Stmts loops;  ///< The For and While statements around it, outermost first.
};

/// What a pass over one launch may consult.
struct Context {
  const Program& program;
  const Target& target;
  Report& report;
  /// No ring gets more slots than this. The pipeline lowers it until shared memory suffices.
  int most_stages = INT32_MAX;
  /// Lowered next: a fragment changes threads in pieces of at most this size, and staging that can go is dropped.
  int64_t most_scratch_bytes = INT64_MAX;

  /// What holds on entry to `launch`.
  Facts facts(const Launch& launch) const;
  /// What holds of the running thread's indices if it is in `team`.
  Expr belongs(const Launch& launch, const Threads& team) const;
  /// Rebuilds the launch's body from the leaves up. The bodies of Parallel loops are left alone.
  Stmt rewrite(const Launch& launch, const std::function<Stmt(const Stmt&, const Site&)>& change) const;
};

/// Thrown by memory planning; the pipeline answers it by trying again with shallower rings.
class SharedMemoryExhausted : public UnsupportedError {
 public:
  explicit SharedMemoryExhausted(UnsupportedError error) : UnsupportedError(std::move(error)) {}
};

}  // namespace tegula
