#pragma once

#include <string>
#include <vector>

#include "ir/stmt.h"

namespace tegula {

/// One `T.Kernel`: `body` runs once for each point of `grid`, in any order.
struct Launch {
  /// The user's hint on the order of blocks: panels of `panel` values of y (of x, if `by_columns`).
  struct Order {
    int panel = 0;
    bool by_columns = false;
  };

  /// The user's hint that these threads should give up or take registers until each has this many.
  struct Trade {
    int first = 0;
    int count = 0;
    int registers = 0;
  };

  SourceLocation where;
  /// One to three axes, x first; extents depend only on symbols and scalar parameters. `order_blocks` leaves one.
  std::vector<Var> blocks;
  Exprs grid;
  int threads = 128;
  Var thread{"thread"};  ///< From 0 to `threads`, x fastest.
  Stmt body;
  Stmts requirements;  ///< Asserts on the arguments alone, for a call to check before anything runs.
  Order order;
  int blocks_per_processor = 0;  ///< How many must fit a processor at once; 0 if any number will do.

  // Set by the passes.
  Var warp{"warp"};          ///< thread / warp size, computed so that the device's compiler knows a warp agrees on it.
  Var lane{"lane"};          ///< thread % warp size.
  Var launched{"launched"};  ///< The number of blocks really launched, which is less than the grid if `persistent`.
  bool persistent = false;
  std::vector<Buffer> workspaces;  ///< Those that a pass has just added; the pipeline moves them to the program.
  int64_t shared_bytes = 0;
  bool blocks_wait = false;  ///< A pass has made some blocks wait for others, so all must run at once.

  std::vector<Trade> trades;
  std::string name;  ///< The user's name for its entry point, if any.
  /// How many blocks along each axis of the grid make a cluster, which runs together; empty if there are no clusters.
  Shape cluster;
  bool waits_first = false;  ///< Every thread starts with a GridDependency that waits.
  /// Its teams loop over all positions of the user's grid, until `draw_tickets` shares those out among the blocks.
  bool draws_tickets = false;

  /// The place of a block in its cluster, x fastest.
  Expr rank() const {
    Expr rank = 0;
    for (size_t axis = cluster.size(); axis-- > 0;) rank = rank * cluster[axis] + blocks[axis] % cluster[axis];
    return rank;
  }
};

/// A tensor or a scalar.
struct Parameter {
  Buffer tensor;
  Var scalar;
};

struct Options {
  bool fast_math = false;
  // Hints, from `pass_configs`.
  bool allow_teams = true;
  bool allow_bulk_copies = true;
  bool allow_asynchronous_units = true;
  bool allow_split_sums = true;
  bool checks_indices = false;  ///< An index from memory that leaves its tensor fails the launch.
  /// Which candidate to take, counted from 1, in place of the one with the least predicted cost.
  int schedule = 0;
  int layouts = 0;
  bool allow_tf32 = true;  ///< Whether matrix units may cut float32 operands short.
};

/// A fact about the arguments that the code relies on: `value` lies in a range and is a multiple of something.
struct Assumption {
  Expr value;
  int64_t least = 0;
  int64_t most = INT64_MAX;
  int64_t multiple_of = 1;
};

/// Launches that run in sequence and see each other's writes.
struct Program {
  std::string name;
  SourceLocation where;
  std::vector<Parameter> parameters;
  std::vector<Var> symbols;  ///< Dynamic sizes and strides, never negative. Each stands alone in some parameter's type.
  std::vector<Buffer> workspaces;
  std::vector<Launch> launches;
  bool may_place_huge = false;  ///< A tensor that it puts at an address may have offsets beyond 32 bits.
  Options options;
  std::vector<Assumption> assumptions;  ///< Set by the passes, as is each tensor's `alignment`.
  std::vector<std::string> sources;     ///< The user's own text for the target's compiler, which Foreign calls into.

  /// Whether a call may pass one tensor for an output and for another parameter, without a copy. Set by the passes.
  enum class Twins : uint8_t {
    Never,
    NotHere,  ///< It may, but other code then runs.
    Here,     ///< So the device's compiler must not be told that the parameters are apart.
  };
  Twins twins = Twins::Never;
};

}  // namespace tegula
