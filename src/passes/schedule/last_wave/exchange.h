// How a helper hands its sums to the owner of their tile.
#pragma once

#include "ir/stmt.h"

namespace tegula::last_wave {

/// A workspace with a slot for each part, in which the elements that one instruction gives a warp lie together.
class Exchange {
 public:
  Exchange(const Gemm& gemm, int64_t slots);

  const Buffer& memory() const { return memory_; }
  /// Stores the sums in a slot, or adds those in the slot to them.
  Stmt move(const Expr& slot, bool adds, const SourceLocation& where) const;

 private:
  Region sums_;
  Digits digits_;
  Buffer memory_;
};

/// A workspace with a flag for each slot, which says that the slot is full.
Buffer make_flags(int64_t slots);
Stmt raise_flag(const Element& flag, const SourceLocation& where);
Stmt await_and_lower(const Element& flag, const SourceLocation& where);

}  // namespace tegula::last_wave
