// Whether the threads of a loop hold the elements of fragments that they touch.
#pragma once

#include "analysis/dependence.h"
#include "analysis/liveness.h"
#include "passes/layouts/solve.h"

namespace tegula::layouts {

/// Each question is about a loop of the launch that has a layout, as have all the fragments that it uses.
class Reach {
 public:
  explicit Reach(const Launch& launch) : on_thread_(Dependence::on_thread(launch)), liveness_(launch.body) {}

  bool holds(const Loop& loop, const FragmentUse& use, const FragmentLayouts& layouts) const;
  /// Whether the loop neither holds what it touches, nor can work on a copy in shared memory.
  bool misfits(const Loop& loop, const FragmentUse& use, const FragmentLayouts& layouts) const;
  /// The fragments that the loop cannot work on where they are.
  BufferSet out_of_reach(const Loop& loop, const FragmentLayouts& layouts) const;
  /// Whether the program can tell which thread runs an iteration. The loop need not have a layout.
  bool shows_threads(const Loop& loop) const;

 private:
  bool outlives(const Loop& loop, const Buffer& written) const;

  Dependence on_thread_;
  Liveness liveness_;
};

}  // namespace tegula::layouts
