// The choice of layouts, apart from any change to the program.
#pragma once

#include "ir/visit.h"
#include "passes/shared/context.h"
#include "passes/shared/fragment_uses.h"

namespace tegula::layouts {

/// A Parallel, or a statement that each thread runs for itself: that is one iteration, replicated over the team.
struct Loop {
  Stmt stmt;
  Threads team;
  Shape shape;
  std::optional<Layout> layout;
  std::vector<FragmentUse> uses;  ///< Writes first.
  int64_t trips = 1;              ///< How often a block runs it, or a guess.

  bool is_parallel() const { return stmt.is<Parallel>(); }
};

using FragmentLayouts = std::map<Buffer, Layout, BufferOrder>;

/// The loops of a launch in program order, and the layouts that they and its fragments have so far.
struct Assignment {
  std::vector<Loop> loops;
  FragmentLayouts fragments;

  /// With the layouts that the user's annotations and the matrix units have fixed.
  static Assignment of(const Launch& launch);
};

/// Adds the layouts that follow from those which are fixed.
Assignment spread(Assignment fixed);
/// Completes an assignment.
Assignment solve(Assignment fixed);

using LoopChange = std::function<Stmt(const Stmt&, const Threads&, const Stmts& enclosing)>;
/// Replaces every statement that is a Loop, in program order.
Stmt map_loops(const Stmt& stmt, Threads team, Stmts enclosing, const LoopChange& change);

/// The layout under which every thread of the team holds all of the fragment.
Layout everywhere(const Buffer& fragment, const Threads& team);

}  // namespace tegula::layouts
