#pragma once

#include "analysis/facts.h"
#include "analysis/in_place.h"
#include "ir/program.h"
#include "support/report.h"
#include "support/variant.h"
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

/// The limits within which one attempt compiles a launch. The first attempt has none.
struct Budget {
  std::optional<int> stages;  ///< The most slots of a ring.
  /// The most that a fragment may take as it changes threads. If this is set, staging that can go is dropped too.
  std::optional<int64_t> scratch_bytes;

  int slots(int asked) const { return std::min(asked, stages.value_or(asked)); }
  int64_t most_scratch_bytes() const { return scratch_bytes.value_or(INT64_MAX); }
  /// Whether the rings that the user asked for did not fit, so that no more should be added.
  bool is_short_for_rings() const { return stages.has_value(); }
  /// Whether the launch did not fit even without rings.
  bool is_short() const { return scratch_bytes.has_value(); }
};

/// What a pass over one launch may consult.
struct Context {
  const Program& program;
  const Target& target;
  Report& report;
  Budget budget;
  Clashes clashes;

  /// What holds on entry to `launch`.
  Facts facts(const Launch& launch) const;
  /// What holds of the running thread's indices if it is in `team`.
  Expr belongs(const Launch& launch, const Threads& team) const;
  /// Rebuilds the launch's body from the leaves up. The bodies of Parallel loops are left alone.
  Stmt rewrite(const Launch& launch, const std::function<Stmt(const Stmt&, const Site&)>& change) const;
};

/// Each pass has a file of its own, which says what it does and why it sits where it does.
using Pass = Launch(Launch launch, const Context& context);

}  // namespace tegula
