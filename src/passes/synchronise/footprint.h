// Which threads can meet at one element, judged by the indices of their accesses.
#pragma once

#include <map>
#include <memory>

#include "analysis/facts.h"

namespace tegula {

/// Indices of threads in the block, in order. Lists that are one object are quicker to compare.
using ThreadList = std::shared_ptr<const std::vector<int64_t>>;

/// Those of `threads` that may pass `condition`.
ThreadList narrowed(const ThreadList& threads, const Var& thread, const Expr& condition);

/// The narrowest group that holds every two threads that meet.
enum class Reach : uint8_t { Thread, Warp, Team };

/// The threads that make an access, and what its index tells about which of them it is.
///
/// In `tile[k * 512 + thread * 4 + v]`, the digit `index / 4 % 128` is the thread's own index whatever `k` and `v` are.
/// Two threads can only meet at an element if all such digits of theirs are equal.
class Footprint {
 public:
  /// `indices` has a null on each axis that tells nothing, and may stop short.
  Footprint(ThreadList threads, Var thread, Exprs indices, Facts facts);

  /// The indices count only if the two accesses are to one buffer.
  friend Reach reach_between(const Footprint& a, const Footprint& b, bool one_buffer, int warp_size);
  /// A footprint that covers both.
  friend Footprint covering(const Footprint& a, const Footprint& b);

 private:
  /// `index / stride` is congruent to a thread's entry in `values`; equal to it if `modulus` is 0.
  struct Digit {
    int64_t modulus = 1;
    std::vector<int64_t> values;
  };

  /// `expr` with zero for all that is not the thread index.
  Expr thread_part(const Expr& expr) const;
  /// What divides the distance between the indices of any two threads; 0 if there is none.
  int64_t stride(size_t axis) const;
  const Digit& digit(size_t axis, int64_t stride) const;
  bool only_thread_decides() const;
  Reach match(const Footprint& other, int warp_size) const;

  ThreadList threads_;
  Var thread_;
  Exprs indices_;
  Facts facts_;
  mutable std::map<std::pair<size_t, int64_t>, Digit> digits_;
  mutable std::optional<Reach> own_reach_;
};

}  // namespace tegula
