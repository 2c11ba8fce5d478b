// Iterations of a Parallel that read and write the same element, as in `s[i] += x[i, j]`.
#pragma once

#include "ir/visit.h"

namespace tegula {

struct Collisions {
  BufferSet buffers;
  std::set<size_t> axes;  ///< Iterations that collide differ only on these.
};

/// Finds those that the indices and tests show. Indices that are read from different places are taken to differ, except
/// in a histogram.
Collisions collisions_in(const Parallel& loop);

}  // namespace tegula
