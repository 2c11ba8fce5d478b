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
  int extra_slots = 0;                 ///< Of each ring, beyond its loop's stages.
  bool starts_in_order = false;        ///< Neighbours among the user's blocks should start together.
};

/// What a producer team could do for a launch.
struct Producer {
  int threads = 0;
  std::vector<EarlyLoad> loads;  ///< In pipelined loops.
  bool gathers = false;          ///< They are not all bulk copies.
  int64_t outer_bytes = 0;       ///< Of the tiles that it would load outside those loops.
  bool is_asked = true;          ///< The user has given those loops their stages.
};

/// The schedule with the least predicted time. The report gets the comparison. Empty if the user asked for none, and
/// none gains.
std::optional<Schedule> choose_schedule(const Launch& launch, const Producer& producer, const Context& context);

}  // namespace tegula
