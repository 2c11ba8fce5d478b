#pragma once

#include <map>

#include "passes/lower/lowering.h"

namespace tegula {

/// Hands out all the hardware barriers of one launch: to teams from the lowest, and to turns from the highest.
class BarrierNumbers {
 public:
  /// The Barrier with its number, or null if its team is one thread. Throws if the device has no more.
  Stmt number(const Stmt& stmt, const Lowering& lowering);

 private:
  std::map<Threads, int> teams_;
  int turns_ = 0;
};

}  // namespace tegula
