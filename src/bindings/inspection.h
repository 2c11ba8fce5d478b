#pragma once

#include <nanobind/nanobind.h>

namespace tegula {

/// What the command line and the pictures show: layouts as tables, and the machine's compilers.
void bind_inspection(nanobind::module_& module);

}  // namespace tegula
