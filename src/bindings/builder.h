#pragma once

#include <nanobind/nanobind.h>

namespace tegula {

/// Adds `Program`, and the submodule `builder` that `tegula.language` traces with.
void bind_builder(nanobind::module_& module);

}  // namespace tegula
