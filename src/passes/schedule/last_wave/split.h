#pragma once

#include "passes/shared/rings.h"

namespace tegula::last_wave {

/// How a persistent grid deals out the user's blocks. Each launched block runs `rounds` of them.
struct Deal {
  Expr launched_at_most;
  Stmt set_up;  ///< Before the loop over rounds.
  Expr rounds;
  Stmt each_round;  ///< At the start of that loop's body.
  Expr position;    ///< Of the user's block.
};

/// Has the blocks that a part-empty last wave would leave idle take over steps of the others' main loop, by changing
/// both slices and adding workspaces to the launch. Empty, with nothing changed, unless that loop only adds up products
/// and the split is likely to pay. `first` is the launched block's index.
std::optional<Deal> split(Launch& launch, Slices& slices, const std::vector<EarlyLoad>& loads, const Var& first,
                          const Var& round, const Context& context);

}  // namespace tegula::last_wave
