#pragma once

#include <map>
#include <variant>

#include "passes/lower/lowering.h"

namespace tegula {

/// Hands out all the hardware barriers of one launch: to teams and to the user's keys from the lowest, and to turns
/// from the highest.
class BarrierNumbers {
 public:
  /// The Barrier with its number, or null if its team is one thread. Throws if the device has no more.
  Stmt number(const Stmt& stmt, const Lowering& lowering);

 private:
  int number_of(const std::variant<Threads, int>& owner) {
    return given_.emplace(owner, given_.size() + 1).first->second;
  }

  std::map<std::variant<Threads, int>, int> given_;
  int turns_ = 0;
};

}  // namespace tegula
