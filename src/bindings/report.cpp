#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/parts.h"
#include "support/report_text.h"

namespace tegula {
namespace {

template <class Value>
auto largest(Value Report::Resources::*field) {
  return [field](const Report& report) {
    Value most = 0;
    for (const Report::Resources& launch : report.launches) most = std::max(most, launch.*field);
    return most;
  };
}

}  // namespace

void bind_report(nb::module_& module) {
  using Entry = Report::Entry;
  using Resources = Report::Resources;
  nb::class_<Report> report(module, "Report", "What the compiler chose for a kernel, and why. Print it.");
  nb::class_<Entry>(report, "Entry", "One choice, made for one line of the program.")
      .def_prop_ro(
          "file", [](const Entry& entry) { return entry.where ? *entry.where.file : ""; },
          "The program's file; empty if no line made the choice.")
      .def_prop_ro(
          "line", [](const Entry& entry) { return entry.where.line; }, "The line in that file.")
      .def_ro("subject", &Entry::subject, "What it is about, in the program's names.")
      .def_ro("choice", &Entry::choice, "The instruction or method.")
      .def_ro("reason", &Entry::reason, "Details, and why nothing better applied.")
      .def_ro("bytes", &Entry::bytes, "The data moved each time, where that is its cost.")
      .def("__repr__", [](const Entry& entry) { return text("<{}>", to_string(entry)); });
  nb::class_<Resources>(report, "Launch", "What one launch uses.")
      .def_ro("threads", &Resources::threads, "Threads in a block.")
      .def_ro("shared_bytes", &Resources::shared_bytes, "Shared memory for a block.")
      .def_ro("registers", &Resources::registers, "Registers for a thread; 0 if ptxas has not run.")
      .def_ro("spilled_bytes", &Resources::spilled_bytes, "What ptxas spilled from registers.")
      .def("__repr__", [](const Resources& launch) { return text("<{}>", to_string(launch)); });
  report.def_ro("gemms", &Report::gemms, "The matrix instruction of each GEMM.")
      .def_ro("copies", &Report::copies, "The instruction of each copy.")
      .def_ro("conversions", &Report::conversions, "The fragments that move between threads.")
      .def_ro("schedule", &Report::schedule, "Rings, teams and the tile loop.")
      .def_ro("call", &Report::call, "How the call that this code is for differs from the usual one.")
      .def_ro("accesses", &Report::accesses, "The width and coalescing of each load and store of a tensor.")
      .def_ro("skipped", &Report::skipped, "The optimisations that did not apply, with the costliest first.")
      .def_ro("launches", &Report::launches, "What each launch uses.")
      .def_ro("compiler_log", &Report::compiler_log, "What NVRTC and ptxas printed.")
      .def_prop_ro("shared_bytes", largest(&Resources::shared_bytes), "The most of any launch.")
      .def_prop_ro("registers", largest(&Resources::registers), "The most of any launch.")
      .def_prop_ro("spilled_bytes", largest(&Resources::spilled_bytes), "The most of any launch.")
      .def("__repr__", [](const Report& self) { return to_string(self); });
}

}  // namespace tegula
