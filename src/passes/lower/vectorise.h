#pragma once

#include "analysis/facts.h"
#include "ir/visit.h"
#include "target/target.h"

namespace tegula {

/// A loop that one thread runs.
struct ThreadLoop {
  Var variable;
  int64_t extent;
  Stmt body;
  int64_t run = 1;            ///< How many consecutive iterations may touch consecutive elements.
  bool must_unroll = false;   ///< It indexes registers.
  bool asynchronous = false;  ///< Copies from global to shared memory may join Queue::Loads.
  /// Set if whole warps run the loop together, and differ in its indices only through this variable.
  Var lane;
  /// The inputs that an iteration may overwrite before it ends, in a call that works in place.
  BufferSet overwritten;
};

/// The loop, with the accesses of several iterations made by one instruction wherever that is proved to be the same.
/// The data passes through a few registers, and the arithmetic stays scalar. Adds the instructions' names to `methods`.
Stmt vectorise(const ThreadLoop& loop, const Facts& facts, const Target& target, std::vector<std::string>& methods);

}  // namespace tegula
