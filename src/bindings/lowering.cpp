#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "analysis/work.h"
#include "bindings/parts.h"
#include "builder/block_barriers.h"
#include "driver/encoding.h"
#include "driver/headers.h"
#include "driver/kernel.h"
#include "driver/program_key.h"
#include "ir/foreign_calls.h"
#include "ir/print.h"
#include "runtime/cuda/flags.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/hip/hiprtc.h"
#include "runtime/metal/probe.h"

namespace tegula {

void bind_lowering(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("fast_math", &Options::fast_math)
      .def_rw("allow_tf32", &Options::allow_tf32)
      .def_rw("allow_teams", &Options::allow_teams)
      .def_rw("allow_bulk_copies", &Options::allow_bulk_copies)
      .def_rw("allow_asynchronous_units", &Options::allow_asynchronous_units)
      .def_rw("allow_split_sums", &Options::allow_split_sums)
      .def_rw("checks_indices", &Options::checks_indices)
      .def_rw("schedule", &Options::schedule)
      .def_rw("layouts", &Options::layouts);
  nb::class_<Lowered>(module, "Lowered")
      .def_prop_ro("name", [](const Lowered& lowered) { return lowered.artifact.name; })
      .def_prop_ro("target", [](const Lowered& lowered) { return lowered.target.name; })
      .def_prop_ro("source", [](const Lowered& lowered) { return lowered.artifact.source; })
      .def_prop_ro("binary", [](const Lowered& lowered) { return as_bytes(lowered.artifact.binary); })
      .def_prop_ro("plan", [](const Lowered& lowered) { return as_bytes(encoded(lowered.artifact)); })
      .def_ro("report", &Lowered::report);

  const auto target_named = [](const std::string& name) {
    return Destination(name, /*use_device=*/false).target(nullptr);
  };
  module.def(
      "lower",
      [=](const Program& program, const Options& options, const std::string& target, int variant,
          const std::vector<std::string>& flags, const std::vector<int>& waived) {
        return lower(with_options(program, options), target_named(target),
                     {static_cast<Variant::Trust>(variant), waived}, {}, cuda::wants_line_information(flags));
      },
      "program"_a, "options"_a, "target"_a, "variant"_a = 0, "flags"_a = std::vector<std::string>(),
      "waived"_a = std::vector<int>(), WithoutGil());
  module.def(
      "passes",
      [=](const Program& program, const Options& options, const std::string& target, const nb::callable& show) {
        lower(with_options(program, options), target_named(target), {},
              [&](std::string_view pass, const Program& after) { show(pass, to_string(after)); });
      },
      "program"_a, "options"_a, "target"_a, "show"_a);
  module.def("inline_headers", [](Program program, std::vector<std::string> flags) {
    inline_headers(program, flags);
    return program;
  });
  module.def("foreign_calls", [](const Program& program) {
    nb::list calls;
    for (const Stmt& call : foreign_calls(program)) {
      nb::list values;
      for (const Foreign::Argument& argument : call.as<Foreign>()->arguments) {
        values.append(argument.value ? nb::cast(argument.value) : nb::none());
      }
      calls.append(nb::make_tuple(call.as<Foreign>()->symbol, values));
    }
    return calls;
  });
  module.def("join_team_barriers", &builder::join_team_barriers);
  module.def("drop_foreign_calls", &drop_foreign_calls);
  nb::class_<Work>(module, "Work")
      .def_ro("matrix_operations", &Work::matrix_operations)
      .def_prop_ro("matrix_type", [](const Work& work) { return name_of(work.matrix_type); })
      .def_ro("other_operations", &Work::other_operations)
      .def_ro("copied_bytes", &Work::copied_bytes)
      .def_ro("bytes", &Work::bytes)
      .def_prop_ro("uncounted", [](const Work& work) { return work.uncounted ? work.uncounted.full() : ""; });
  module.def("count_work", [](const Program& program, const std::map<std::string, int64_t>& scalars,
                              const std::map<std::string, Shape>& tables) {
    return count_work(program, {scalars, tables});
  });
  module.def("metal_probe_source", &metal_probe_source);
  module.def(
      "assemble",
      [](const Lowered& lowered, const std::vector<std::string>& flags, std::optional<int> cuda_version) {
        Report report = lowered.report;
        std::string binary;
        {
          const nb::gil_scoped_release without_gil;
          const std::string& architecture = lowered.target.architecture;
          binary =
              lowered.target.dialect == Target::Dialect::Hip
                  ? hip::compile_code_object(lowered.artifact, architecture, flags, report)
                  : cuda::compile_cubin(lowered.artifact, architecture, flags, report, cuda_version.value_or(INT_MAX));
        }
        return std::pair(as_bytes(binary), report);
      },
      "lowered"_a, "flags"_a, "cuda_version"_a.none());

  module.def(
      "ptx",
      [](const Lowered& lowered, const std::vector<std::string>& flags) {
        return cuda::compile_ptx(lowered.artifact, lowered.target.architecture, flags);
      },
      WithoutGil());

  module.def("enable_cache", &enable_cache);
  module.def("cache_folder", [] { return as_bytes(cache_folder()); });
  module.def("program_key", [](const Program& program, const Options& options) {
    return as_bytes(tuning_key_of(with_options(program, options)));
  });
  module.def("cache_limit", &cache_limit);
}

}  // namespace tegula
