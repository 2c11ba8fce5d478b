// Builds a Program one statement at a time, in source order, and refuses the user's mistakes on the way.
//
// This class keeps the nest of open blocks. The language's constructs are functions over it, in the other headers of
// this folder. A Builder that has thrown is not used again.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <set>

#include "analysis/facts.h"
#include "ir/visit.h"

namespace tegula::builder {

/// One statement of the user's source.
struct Step {
  Stmt stmt;  ///< Null for a binding that was substituted.
  bool is_binding = false;
};

/// A place between two statements.
struct Moment {
  int64_t frame = 0;
  size_t position = 0;
  int64_t changes = 0;  ///< How many statements and loops before it may have changed memory.
};

/// An open block.
struct Frame {
  enum class Kind : uint8_t { Function, Launch, Branch, Loop, Parallel, Operand };

  Kind kind = Kind::Function;
  int64_t id = 0;
  SourceLocation where;
  Facts facts;               ///< What holds at the end of the block so far.
  bool reachable = true;     ///< If false, it provably never runs, so nothing in it is out of range.
  std::vector<int> threads;  ///< Those that may run it, in order.
  std::vector<Var> axes;     ///< Of the Parallel loops that it is in.
  Stmts body;
  std::vector<Step> steps;
  std::set<int64_t> variables;  ///< Defined here, as are `buffers`.
  BufferSet buffers;
  Expr condition;             ///< Of a Branch; in a loop or a lazy operand, what holds if it runs at all.
  std::optional<Stmt> then;   ///< Set in a Branch's second side.
  bool is_remainder = false;  ///< It is such a side, which holds what follows a branch that returned.
  std::map<Buffer, Expr, BufferOrder> reducers;  ///< Where each held its results when the block began.
  /// Makes the statement that the finished block stands for.
  std::function<Stmt(const Frame&)> wrap;
};

/// A fragment that iterations of a parallel loop add into.
struct Reducer {
  Buffer partial;
  Combiner combiner = Combiner::Add;
  bool gathering = false;  ///< Between its initialisation and its finalisation.
  /// While it is gathering: a condition under which it has been finalised all the same, by one side of a branch.
  Expr finalised_if = boolean(false);

  /// Where it holds its results.
  Expr is_final() const { return gathering ? finalised_if : boolean(true); }
};

/// What the uses of an array of matrix tiles have said of it so far, and where.
struct TileClaims {
  struct Claim {
    int value;
    SourceLocation where;
  };

  std::optional<Claim> role;
  std::array<std::optional<Claim>, 3> extents;  ///< Rows, columns, and the third side of its products.
  std::vector<Claim> orders;
};

/// What is said about buffers after they are made. It is applied when a launch or the program ends.
struct Notes {
  template <class Value>
  using ByBuffer = std::map<Buffer, Value, BufferOrder>;

  ByBuffer<BufferNode> changed;       ///< The buffer with its annotations.
  ByBuffer<IndexMap> global_layouts;  ///< In this launch.
  ByBuffer<Reducer> reducers;
  ByBuffer<TileClaims> tiles;
  ByBuffer<Assert> views;  ///< What must hold where a view is used, if that depends on the call's arguments.
  Buffer returned;         ///< This launch's flag of the threads that have returned.
  Buffer generator;        ///< This launch's random number state.

  BufferNode& change(const Buffer& buffer) { return changed.try_emplace(buffer, *buffer).first->second; }
};

class Builder {
 public:
  Builder(std::string name, const SourceLocation& where);

  /// The user's line, which the caller keeps current.
  SourceLocation where;
  Notes notes;

  // ---- The program.

  /// Variables in a tensor's shape and strides that nothing defines become the program's symbols.
  void add_parameter(const Parameter& parameter);
  void add_workspace(const Buffer& buffer);
  /// Foreign source, which is kept once however often it is given.
  void add_source(const std::string& source);
  const Program& program() const { return program_; }
  /// A workspace that an operation inside a launch needs.
  void add_hidden_workspace(const Buffer& buffer);
  void note_huge_tensor() { program_.may_place_huge = true; }
  /// `order` lists the parameters, by their place among the calls of `add_parameter`.
  Program finish(const std::vector<int>& order);

  // ---- Launches.

  /// Gives the block indices. `close` ends the launch.
  Exprs open_launch(const Exprs& grid, const Shape& threads, const std::vector<std::string>& names);
  bool in_launch() const { return frames_.size() > 1 && frames_[1].kind == Frame::Kind::Launch; }
  /// The open launch. `operation` names the construct in the error if there is none.
  Launch& launch(std::string_view operation);
  /// Refuses an operation of the whole team where one thread runs alone.
  void require_team(std::string_view operation);
  int64_t thread_extent(int64_t axis);
  Expr thread_index(int64_t axis);
  Expr block_extent(int64_t axis);
  Expr block_index(int64_t axis);
  const std::vector<Var>& blocks() const { return program_.launches.back().blocks; }

  // ---- Blocks and statements.

  Frame& top() { return frames_.back(); }
  const std::vector<Frame>& frames() const { return frames_; }
  const Facts& facts() const { return frames_.back().facts; }
  /// Starts a block inside the current one, knowing what that knows.
  Frame& open(Frame::Kind kind, std::function<Stmt(const Frame&)> wrap = {});
  /// Ends the current block and adds its statement to the enclosing one.
  void close();
  /// Ends the current block and hands it over.
  Frame take();
  void emit(const Stmt& stmt);
  /// The same for one that writes only a new buffer, so that values from before it need no snapshot.
  void emit_unseen(const Stmt& stmt);
  /// Adds a statement whose parts were emitted, and so checked, before.
  void append(const Stmt& stmt);
  /// Whether `value` depends only on dynamic sizes and scalar parameters.
  bool is_known_at_call(const Expr& value) const;
  /// Fails a call that gets here unless `check` holds: before its launch if that can be known by then, and otherwise by
  /// the statement that this gives.
  Stmt require(Assert check);
  /// Refuses an expression that names a variable or a buffer whose block has ended.
  void check(const Expr& expr) const;

  /// The user's `name = value`: an expression that keeps the value that `value` has now.
  Expr bind(const std::string& name, const Expr& value);
  /// `value` if it reads no memory, else a variable bound to it.
  Expr snapshot(const std::string& name, const Expr& value);
  /// A new variable bound to `value`.
  Expr let(const std::string& name, const Expr& value);
  Moment now() const { return {frames_.back().id, frames_.back().body.size(), changes_}; }
  /// What `value` was at an earlier moment. If memory may have changed since, a binding is inserted there.
  Expr as_of(const Moment& moment, const Expr& value);

 private:
  void check(const Expr& expr, const std::set<int64_t>& variables) const;
  void check(const Buffer& buffer, bool as_tiles = false) const;
  bool is_defined(const Expr& variable) const;
  void add(const Stmt& stmt);

  Program program_;
  std::vector<Frame> frames_;
  Shape thread_shape_;
  int64_t statements_ = 0;
  int64_t changes_ = 0;
  int64_t opened_ = 0;
};

/// "(2, 64)", for messages.
std::string describe(const Shape& shape);
std::string describe(const Exprs& shape);

}  // namespace tegula::builder
