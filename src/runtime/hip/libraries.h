#pragma once

#include <string>
#include <string_view>

namespace tegula::hip {

/// The file of one of ROCm's libraries, such as "libhiprtc", found without opening it; empty if there is none.
std::string find_rocm_library(std::string_view stem);

}  // namespace tegula::hip
