// The tensors that a call allocates.
#pragma once

#include <vector>

#include "ir/program.h"

namespace tegula {

/// The parameters that `out_idx` names, in its order. Refuses one that the program could only return uninitialised.
std::vector<size_t> find_outputs(const Program& program, const std::vector<int64_t>& out_idx);

/// Adds a first launch for each output or workspace that the program accumulates into, which fills it with the value
/// that changes no result: zero for a sum, and the lowest value for a maximum.
Program start_accumulators(Program program, const std::vector<size_t>& outputs);

}  // namespace tegula
