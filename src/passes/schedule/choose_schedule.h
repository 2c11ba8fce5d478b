#pragma once

#include "passes/shared/context.h"
#include "passes/shared/rings.h"

namespace tegula {

/// One way to run the loads of a launch's pipelined loops ahead.
struct Schedule {
  std::string_view name;
  bool teams = false;      ///< A producer team makes them,
  bool tile_loop = false;  ///< and each block runs several of the user's.
  int most_stages = INT32_MAX;
};

/// The schedule with the least predicted time, for a launch to which a team of `producers` threads could give these
/// loads. The report gets the comparison.
Schedule choose_schedule(const Launch& launch, const std::vector<EarlyLoad>& loads, int producers,
                         const Context& context);

}  // namespace tegula
