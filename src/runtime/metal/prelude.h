#pragma once

#include <string>

namespace tegula::metal {

/// `kernels` after the parts of the prelude that they need. The emitter and the probe share it.
std::string with_prelude(std::string kernels);

}  // namespace tegula::metal
