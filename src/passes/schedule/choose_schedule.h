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
  bool shares = false;                 ///< Neighbouring blocks share their loads,
  std::optional<size_t> sharing_axis;  ///< along this axis of the grid.
  int64_t resident_blocks = 1;         ///< How many a processor is expected to hold.
};

/// The schedule with the least predicted time, for a launch to which a team of `producers` threads could give these
/// loads; it `gathers` if they are not all bulk copies. The report gets the comparison.
Schedule choose_schedule(const Launch& launch, const std::vector<EarlyLoad>& loads, int producers, bool gathers,
                         const Context& context);

}  // namespace tegula
