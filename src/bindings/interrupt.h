#pragma once

#include <nanobind/nanobind.h>

namespace tegula {

/// Makes long work heed Python's signal handlers in the main thread, and a `StopFlag` in any other.
void bind_interrupts(nanobind::module_& module);

}  // namespace tegula
