// A call may pass one tensor as an input and as an output, if the program reads each element before it writes there.
// Every pass must keep that order, also between threads.
#pragma once

#include "analysis/effects.h"
#include "passes/shared/context.h"

namespace tegula {

/// The other parameters that these writes may change in such a call. No read of them may be put off past the writes.
BufferSet overwritten_inputs(const Effects& effects, const Context& context);

/// Whether two loops of one shape move through a tensor each by the same steps. If they cover the same elements, equal
/// iterations then take the same one.
bool take_same_steps(const Parallel& one, const Buffer& its_tensor, const Parallel& other, const Buffer& others_tensor);

}  // namespace tegula
