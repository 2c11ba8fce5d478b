// The matrix units of data-centre Blackwell, which sum in tensor memory.
#pragma once

#include "target/target.h"

namespace tegula {

/// `target` with tcgen05 ahead of its own units. Throws UnsupportedError if the architecture has no tensor memory.
Target with_tcgen05(Target target);

}  // namespace tegula
