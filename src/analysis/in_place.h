// Whether a call may pass one tensor for two parameters.
#pragma once

#include <vector>

#include "ir/program.h"
#include "ir/visit.h"

namespace tegula {

/// For each parameter that the program writes, the parameters that must be other tensors than it, because the result
/// would else differ from that of separate tensors.
using Clashes = std::vector<std::vector<int>>;

/// Two may be one tensor if each element is read only by the block that writes it, and first. That holds in an
/// elementwise or row-wise kernel, and not in a product, a stencil or a transposition. It takes for granted that no
/// two blocks write different values to one element.
Clashes find_clashes(const Program& program);

/// The other parameters whose memory a call may give to `output` too.
BufferSet passed_alike(const Buffer& output, const Program& program, const Clashes& clashes);

}  // namespace tegula
