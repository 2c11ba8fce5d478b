#pragma once

#include <string_view>

#include "target/target.h"

namespace tegula {

/// The target that `name` gives, such as "hip:gfx942". Throws UnsupportedError for an architecture that Tegula lacks.
Target amd_target(std::string_view name);

}  // namespace tegula
