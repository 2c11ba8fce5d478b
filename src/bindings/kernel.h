#pragma once

#include <nanobind/nanobind.h>

namespace tegula {

/// Adds lowering, compiling and calling, and their report, to the extension.
void bind_kernel(nanobind::module_& module);

}  // namespace tegula
