// The parts of the extension, each in a file of its name.
#pragma once

#include <nanobind/nanobind.h>

#include "ir/program.h"

namespace tegula {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// `Program`, and the submodule `builder` that `tegula.language` traces with.
void bind_builder(nb::module_& module);
/// Adds to that submodule the statements: functions whose first argument is the Builder.
void bind_statements(nb::module_& module);
/// Into the builder's submodule.
void bind_scaled_gemm(nb::module_& module);
void bind_report(nb::module_& module);
/// Compiling with no device, and the cache.
void bind_lowering(nb::module_& module);
/// What this machine has, memory on its GPUs, and their clocks.
void bind_devices(nb::module_& module);
void bind_kernel(nb::module_& module);
/// The quick way to repeat a call of one of `tegula.ops`.
void bind_shortcuts(nb::module_& module);
/// Layouts as tables, for the pictures.
void bind_inspection(nb::module_& module);
/// Makes long work heed Python's signal handlers in the main thread, and a `StopFlag` in any other.
void bind_interrupts(nb::module_& module);

/// Paths, and so the messages that quote them, need not be UTF-8.
inline nb::bytes as_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }
/// For text that may quote a path, a compiler or a damaged file, none of which need be UTF-8.
inline nb::str as_text(std::string_view bytes) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

inline Program with_options(Program program, const Options& options) {
  program.options = options;
  return program;
}

}  // namespace tegula
