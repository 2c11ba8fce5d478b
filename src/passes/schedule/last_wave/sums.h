// Whether the main loop of a kernel may be split between blocks.
#pragma once

#include "analysis/facts.h"
#include "ir/visit.h"

namespace tegula::last_wave {

/// The loop that is split, and the fragments that it adds to.
struct Sums {
  For loop;
  int64_t steps;
  std::vector<Gemm> gemms;  ///< One for each fragment.
  BufferSet start_at_zero;
};

/// Empty unless any block could run any of the main loop's steps, and what comes before it, with no other effect.
std::optional<Sums> find_sums(const Launch& launch, const Facts& facts);

}  // namespace tegula::last_wave
