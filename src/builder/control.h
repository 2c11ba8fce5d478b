// Branches and loops. Each `open_*` starts a block that `Builder::close` ends.
#pragma once

#include "builder/builder.h"
#include "builder/layouts.h"

namespace tegula::builder {

/// A side that holds tile operations and is taken by a range of threads becomes a Team.
void open_if(Builder& builder, const Expr& condition);
void open_else(Builder& builder);
/// A branch that these groups of 128 threads take.
void open_groups(Builder& builder, const Shape& groups);
/// `choose`, where making a side may emit statements: they run only if that side is taken.
Expr choose_lazily(Builder& builder, const Expr& condition, const std::function<Expr()>& then,
                   const std::function<Expr()>& otherwise);

/// As Python's `range`.
struct Bounds {
  Expr start, stop, step;
};

/// The hints of T.Pipelined. `order` and `stage` are empty, or have an entry for each statement or each group.
struct Schedule {
  int stages = 0;
  Shape order, stage;
  bool grouped = false;
};

/// These give the loop's value, or one for each axis.
Expr open_serial(Builder& builder, const std::string& name, const Bounds& bounds, bool vectorized = false,
                 int unroll = 0);
Expr open_pipelined(Builder& builder, const std::string& name, const Bounds& bounds, const Schedule& schedule);
Exprs open_parallel(Builder& builder, const std::vector<std::string>& names, const Exprs& extents,
                    const std::optional<ThreadLayout>& layout, int coalesced_width);
/// `loop`, after a check that each extent which was cast from 64 bits fits its axis.
Stmt with_checked_extents(Builder& builder, Parallel loop, const SourceLocation& where);
Exprs open_persistent(Builder& builder, const Exprs& domain, const Expr& wave_size, const Expr& index,
                      const Expr& group_size);
/// Statements that making the condition emits run before each test. If `condition` gives nothing, no loop is opened.
bool open_while(Builder& builder, const std::function<std::optional<Expr>()>& condition);
void jump(Builder& builder, bool breaks);
/// Whether `stmt` holds, outside any Team, something that the threads which run it must all reach.
bool needs_team(const Stmt& stmt);

}  // namespace tegula::builder
