// A fault of ptxas 12.8 to 13.0. It joins min(min(a, -b), c), or the same of max, into one instruction that has b for
// -b.
#pragma once

#include <string_view>

namespace tegula::cuda {

/// Whether the PTX has a signed minimum or maximum of a negation, whose result may go into another.
bool may_lose_negation(std::string_view ptx);

}  // namespace tegula::cuda
