#pragma once

#include <string>
#include <string_view>

namespace tegula::metal {

/// `kernels` after the parts of the prelude that they need. The emitter and the probe share it.
std::string with_prelude(std::string_view kernels);

}  // namespace tegula::metal
