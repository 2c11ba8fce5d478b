// Variables that a Parallel sets, or local arrays that it adds into, and that a later statement reads. Each thread then
// has its own share of the loop's work.
#pragma once

#include "ir/program.h"

namespace tegula {

struct Share {
  Stmt loop;
  Buffer variable;
  /// The program tells the threads' shares apart: it shuffles them, adds them atomically or stores each in its place.
  bool is_kept = false;
  /// Otherwise, a statement that needs all threads to agree on the variable, if there is one.
  Stmt needs_whole;
};

std::vector<Share> shares_in(const Launch& launch);

}  // namespace tegula
