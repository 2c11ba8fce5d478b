// Iterations of a Parallel that read and write the same element, as in `s[i] += x[i, j]`.
#pragma once

#include "ir/visit.h"

namespace tegula {

struct Collision {
  std::set<size_t> axes;  ///< Iterations that collide differ only on these.
  /// If not, they collide only on some data or sizes, as in `Y[rows[i]] += x[i]`, where `rows` may be a permutation.
  bool is_expected = false;
};

/// For each root buffer in which iterations may collide. Rows whose distance is a run-time value are taken to be apart.
std::map<Buffer, Collision, BufferOrder> collisions_in(const Parallel& loop);

}  // namespace tegula
