// How long a processor's engines take over a tile operation, before anything is known of its layout.
#pragma once

#include "ir/stmt.h"
#include "target/target.h"

namespace tegula {

/// In cycles of a processor that has enough threads to keep busy.
struct Effort {
  double matrix = 0;
  double arithmetic = 0;
  double memory = 0;          ///< Of the tensors that it reads and writes.
  double barriers = 0;        ///< How many it is likely to need.
  bool asynchronous = false;  ///< Its products run on while the threads do other things.

  void add(const Effort& other, double times);
};

/// Of one run of the statement itself. A Parallel counts with all that it holds.
Effort effort_of(const Stmt& stmt, const Target& target);
/// Of the statement and all that it holds.
Effort total_effort(const Stmt& stmt, const Target& target);

/// The instructions that a statement's own value takes, leaving out the arithmetic of indices.
double operations_of(const Stmt& stmt);

}  // namespace tegula
