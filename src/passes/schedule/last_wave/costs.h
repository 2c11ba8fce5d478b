// Whether splitting the last wave pays, and into which parts.
#pragma once

#include "passes/schedule/last_wave/sums.h"
#include "passes/shared/rings.h"
#include "target/target.h"

namespace tegula::last_wave {

/// Long enough for the boxes that `defer_stores` sends, one after each step, which saves it a copy of their code.
constexpr int64_t kShortestPart = 4;

/// Times are in steps of the loop.
struct Costs {
  int64_t steps;
  int64_t exchange;  ///< Of writing one part's sums, or of adding them.
  int64_t signal;
  int64_t most_helpers;  ///< Of one tile: another would cost its owner more than it saves.
  int64_t busy_blocks;   ///< Enough to keep the device busy.
  int64_t resident_blocks;
};

Costs estimate(const Sums& sums, const Launch& launch, int64_t shared_bytes, const std::vector<EarlyLoad>& loads,
               const Target& target);

/// The division of the work, as a block computes it. Its members are constants if its arguments are.
struct Waves {
  Stmts bindings;
  Expr whole;   ///< Waves in which every block has a tile of its own.
  Expr owners;  ///< Blocks that have one in the wave after those.
  Expr idle;
  Expr parts;   ///< Of each such tile's loop that helpers run; 0 if it is not split.
  Expr length;  ///< The steps in such a part.

  Waves(const Expr& tiles, const Expr& launched, const Costs& costs, const SourceLocation& where);
};

}  // namespace tegula::last_wave
