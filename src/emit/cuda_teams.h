#pragma once

#include "ir/program.h"

namespace tegula {

/// Puts each Team under a test of its threads. Neighbours that share no thread become the arms of one branch, which is
/// how ptxas sees that their registers are never needed together.
Stmt branch_on_teams(const Stmt& stmt, const Launch& launch, int warp_size);

}  // namespace tegula
