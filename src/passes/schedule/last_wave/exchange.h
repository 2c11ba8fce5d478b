// How a helper hands its sums to the owner of their tile.
#pragma once

#include <functional>

#include "ir/stmt.h"

namespace tegula::last_wave {

/// A workspace with a slot for each part, in which the elements that one instruction gives a warp lie together.
class Exchange {
 public:
  Exchange(const Gemm& gemm, int64_t slots);

  const Buffer& memory() const { return memory_; }
  Stmt store(const Expr& slot, const SourceLocation& where) const;
  /// Adds those in a slot to the sums, if it `is_full`.
  Stmt add(const Expr& slot, const Expr& is_full, const SourceLocation& where) const;

 private:
  Stmt for_each(const Expr& slot, const std::function<Stmt(const Element& own, const Element& stored)>& move,
                const SourceLocation& where) const;

  Region sums_;
  Digits digits_;
  Buffer memory_;
};

}  // namespace tegula::last_wave
