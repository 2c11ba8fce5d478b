// Loads from global memory whose value several slots of a thread share. Each is made once, under one guard, into a
// few registers. It can then also move ahead of a wait for the matrix unit, and out of a loop whose rounds share it.
#pragma once

#include "analysis/effects.h"
#include "passes/lower/vectorise.h"

namespace tegula {

class EarlyReads {
 public:
  EarlyReads(const Launch& launch, const Target& target) : target_(target), whole_(effects_of(launch.body)) {}

  /// Makes `loop` take such values from registers, and gives the statements that fill those. `digits` are the extents
  /// of the digits of its variable, fastest first.
  Stmt take_from(ThreadLoop& loop, const Shape& digits, const Facts& facts);
  /// Moves the reads that stand in a Block ahead of the products that it waits for.
  Stmt before_products(const Stmt& sequence) const;
  /// Moves the small reads that are the same in every round of a For to before it.
  Stmt out_of_loop(const Stmt& loop) const;

 private:
  /// Whether the statement at `index` allocates the registers of a movable read, which the next one fills.
  bool starts_read(const Stmts& sequence, size_t index) const;
  Stmt extract(const Stmt& stmt, const Stmt& loop, int64_t& room, Stmts& moved) const;

  const Target& target_;
  Effects whole_;
  BufferSet movable_;  ///< Registers that hold elements of a tensor which the launch never changes.
};

}  // namespace tegula
