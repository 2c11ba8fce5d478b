#include "bindings/kernel.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "bindings/arguments.h"
#include "driver/kernel.h"
#include "driver/program_key.h"
#include "ir/print.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/timer.h"
#include "runtime/export/loaded_kernel.h"
#include "runtime/metal/probe.h"
#include "runtime/staging.h"
#include "runtime/vulkan/gpu.h"
#include "support/report_text.h"

namespace tegula {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Program with_options(Program program, const Options& options) {
  program.options = options;
  return program;
}

Shape element_strides(const Argument& tensor) {
  Shape strides = tensor.byte_strides;
  for (int64_t& stride : strides) stride /= tensor.element_bytes;
  return strides;
}

bool is_dynamic(const Formula& formula) {
  return std::ranges::count(formula.steps, Formula::Op::Symbol, &Formula::Step::op) != 0;
}

/// For each parameter: its name, its dtype, whether the kernel may write through it, and the shape and strides of the
/// array to pass. Those are None for a scalar, and if they are dynamic.
nb::list describe_parameters(const Artifact& artifact) {
  nb::list all;
  for (const Artifact::Parameter& parameter : artifact.parameters) {
    if (!parameter.is_tensor || std::ranges::any_of(parameter.shape, is_dynamic) ||
        std::ranges::any_of(parameter.strides, is_dynamic)) {
      all.append(nb::make_tuple(parameter.name, name_of(parameter.type), parameter.written || !parameter.is_tensor,
                                nb::none(), nb::none()));
      continue;
    }
    const Argument tensor = tensor_for(parameter, {});
    all.append(nb::make_tuple(parameter.name, name_of(tensor.type.value_or(DType::UInt8)), parameter.written,
                              tensor.shape, element_strides(tensor)));
  }
  return all;
}

/// For each parameter: whether it is a tensor of 4-bit elements, the symbol that a scalar gives, and the formulas of a
/// tensor's shape and strides, each a list of operations and operands.
nb::list describe_sizes(const Artifact& artifact) {
  static constexpr std::array kNames{"constant", "symbol", "add", "sub", "mul", "floordiv", "mod", "min", "max"};
  const auto listed = [](const std::vector<Formula>& formulas) {
    std::vector<std::vector<std::pair<std::string_view, int64_t>>> all;
    for (const Formula& formula : formulas) {
      all.emplace_back();
      for (const Formula::Step& step : formula.steps)
        all.back().emplace_back(kNames[static_cast<size_t>(step.op)], step.operand);
    }
    return all;
  };
  nb::list all;
  for (int index = 0; index < artifact.parameters.size(); ++index) {
    const Artifact::Parameter& parameter = artifact.parameters[index];
    const auto given = std::ranges::find(artifact.symbols, index, &Artifact::Symbol::parameter);
    const auto symbol = given == artifact.symbols.end() ? nb::none() : nb::cast(given - artifact.symbols.begin());
    all.append(nb::make_tuple(bits_of(parameter.type) < 8, symbol, listed(parameter.shape), listed(parameter.strides)));
  }
  return all;
}

/// Paths, and so the messages that quote them, need not be UTF-8.
nb::bytes as_bytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// A kernel that takes Python objects and allocates some of its outputs.
class CallableKernel {
 public:
  explicit CallableKernel(std::unique_ptr<Kernel> compiled)
      : lowered_(compiled->lowered()), cache_(compiled->cache()), kernel_(std::move(compiled)) {}
  explicit CallableKernel(std::unique_ptr<LoadedKernel> loaded)
      : lowered_{{.name = loaded->artifact().target}, loaded->artifact(), loaded->report()},
        kernel_(std::move(loaded)) {}

  const Lowered& lowered() const { return lowered_; }
  const CacheOutcome& cache() const { return cache_; }
  const Executable& kernel() const { return *kernel_; }
  const std::vector<size_t>& outputs() const { return kernel_->outputs(); }

  nb::object call(const nb::args& given, const nb::kwargs& keywords) {
    if (!keywords.empty()) {
      throw Error({}, "{}() takes its arguments by position, but got `{}=`", lowered().artifact.name,
                  nb::str(keywords.keys()[0]).c_str());
    }
    return with_arguments(
        given, [&](CallArguments& call) { kernel_->run(call.arguments(), call.stream(), call.allocator()); });
  }

  double time(const nb::tuple& given, int repeats) {
    double seconds = 0;
    with_arguments(
        given, [&](const CallArguments& call) { seconds = kernel_->time(call.arguments(), call.stream(), repeats); });
    return seconds;
  }

  /// The outputs that a call with these arguments would allocate. Nothing runs.
  nb::object outputs_for(const nb::tuple& given) const {
    return with_arguments(given, [](const CallArguments&) {});
  }

  /// Takes an object for every parameter, and gives the source, the words of the parameters and sizes, each workspace's
  /// bytes, each launch's entry, blocks and threads, and each assertion's message.
  nb::tuple plan(const nb::tuple& all) {
    const CallArguments call(every_object(all));
    const auto [artifact, binding] = [&] {
      const nb::gil_scoped_release without_gil;
      return kernel_->plan(call.arguments());
    }();
    nb::list workspaces, launches, failures;
    for (const Artifact::Message& message : artifact.messages) failures.append(as_bytes(message.pieces.front()));
    for (const auto& workspace : artifact.workspaces)
      workspaces.append(tensor_for(workspace, binding.symbols).span().last);
    for (const Artifact::Launch& launch : artifact.launches) {
      launches.append(nb::make_tuple(launch.entry, launch.blocks.evaluate(binding.symbols), launch.threads));
    }
    return nb::make_tuple(artifact.source, Shape(binding.words.begin(), binding.words.end()), workspaces, launches,
                          failures);
  }

  /// Takes an object for every parameter, outputs included. Runs once and returns nothing if `count` is 0.
  std::vector<double> time_each(const nb::tuple& all, int count) {
    const CallArguments call(every_object(all));
    const nb::gil_scoped_release without_gil;
    if (count > 0) return kernel_->time_each(call.arguments(), call.stream(), count);
    kernel_->run(call.arguments(), call.stream());
    return {};
  }

 private:
  /// Calls `use` without the GIL, and returns the outputs that were allocated for it.
  template <class Use>
  nb::object with_arguments(const nb::tuple& given, const Use& use) const {
    const std::vector<nb::handle> objects = spread(given);
    CallArguments arguments(objects);
    nb::object result = outputs().empty() ? nb::none() : allocate_outputs(objects, arguments);
    {
      const nb::gil_scoped_release without_gil;
      use(arguments);
      arguments.finish(lowered().artifact.name);
    }
    return result;
  }

  std::vector<nb::handle> every_object(const nb::tuple& all) const {
    std::vector<nb::handle> objects;
    for (const nb::handle object : all) objects.push_back(object);
    if (objects.size() != lowered().artifact.parameters.size()) internal_error("a parameter has no argument");
    return objects;
  }

  bool is_output(size_t index) const { return std::ranges::count(outputs(), index) != 0; }

  /// One object for each parameter, null for an output.
  std::vector<nb::handle> spread(const nb::tuple& given) const {
    const Artifact& artifact = lowered().artifact;
    std::vector<nb::handle> objects(artifact.parameters.size());
    if (given.size() != objects.size() - outputs().size()) {
      std::vector<std::string> names;
      for (size_t index = 0; index < objects.size(); ++index) {
        if (!is_output(index)) names.push_back(text("`{}`", artifact.parameters[index].name));
      }
      const Error error({}, "{}() takes {} argument{} ({}), but got {}", artifact.name, names.size(),
                        names.size() == 1 ? "" : "s", join(names), given.size());
      throw outputs().empty() ? error : error.hint("the outputs that the kernel allocates are left out of the call");
    }
    for (size_t index = 0, next = 0; index < objects.size(); ++index) {
      if (!is_output(index)) objects[index] = given[next++];
    }
    return objects;
  }

  nb::object allocate_outputs(const std::vector<nb::handle>& objects, CallArguments& arguments) const {
    static nb::handle allocate;
    if (!allocate) allocate = nb::object(nb::module_::import_("tegula._outputs").attr("allocate")).release();

    const Artifact& artifact = lowered().artifact;
    const Binding binding = bind_arguments(artifact, arguments.arguments());
    nb::list inputs;
    for (size_t index = 0; index < objects.size(); ++index) {
      if (arguments.arguments()[index].kind == Argument::Kind::Tensor) inputs.append(objects[index]);
    }
    const Device device = inputs.empty() ? kernel_->device() : binding.device;
    nb::list results;
    for (const size_t index : outputs()) {
      const Argument wanted = tensor_for(artifact.parameters[index], binding.symbols);
      const nb::object output = allocate(inputs, to_string(device), wanted.shape, element_strides(wanted),
                                         name_of(wanted.type.value_or(DType::UInt8)));
      arguments.supply(index, output);
      results.append(output);
    }
    return outputs().size() == 1 ? nb::object(results[0]) : nb::object(results);
  }

  Lowered lowered_;
  CacheOutcome cache_;
  std::unique_ptr<Executable> kernel_;
};

template <class Value>
auto largest(Value Report::Resources::*field) {
  return [field](const Report& report) {
    Value most = 0;
    for (const Report::Resources& launch : report.launches) most = std::max(most, launch.*field);
    return most;
  };
}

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
      .def_ro("launches", &Report::launches, "What each launch uses.")
      .def_ro("compiler_log", &Report::compiler_log, "What NVRTC and ptxas printed.")
      .def_prop_ro("shared_bytes", largest(&Resources::shared_bytes), "The most of any launch.")
      .def_prop_ro("registers", largest(&Resources::registers), "The most of any launch.")
      .def_prop_ro("spilled_bytes", largest(&Resources::spilled_bytes), "The most of any launch.")
      .def("__repr__", [](const Report& self) { return to_string(self); });
}

void bind_lowering(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("fast_math", &Options::fast_math)
      .def_rw("allow_teams", &Options::allow_teams)
      .def_rw("allow_bulk_copies", &Options::allow_bulk_copies)
      .def_rw("allow_asynchronous_units", &Options::allow_asynchronous_units)
      .def_rw("allow_split_sums", &Options::allow_split_sums);
  nb::class_<Lowered>(module, "Lowered")
      .def_prop_ro("name", [](const Lowered& lowered) { return lowered.artifact.name; })
      .def_prop_ro("target", [](const Lowered& lowered) { return lowered.target.name; })
      .def_prop_ro("source", [](const Lowered& lowered) { return lowered.artifact.source; })
      .def_prop_ro("binary",
                   [](const Lowered& lowered) {
                     return nb::bytes(lowered.artifact.binary.data(), lowered.artifact.binary.size());
                   })
      .def_ro("report", &Lowered::report);

  const auto target_named = [](const std::string& name) {
    return Destination(name, /*use_device=*/false).target(nullptr);
  };
  module.def(
      "lower",
      [=](const Program& program, const Options& options, const std::string& target, bool general) {
        return lower(with_options(program, options), target_named(target),
                     general ? Variant::General : Variant::Aligned);
      },
      "program"_a, "options"_a, "target"_a, "general"_a = false, WithoutGil());
  module.def(
      "passes",
      [=](const Program& program, const Options& options, const std::string& target, const nb::callable& show) {
        lower(with_options(program, options), target_named(target), Variant::Aligned,
              [&](std::string_view pass, const Program& after) { show(pass, to_string(after)); });
      },
      "program"_a, "options"_a, "target"_a, "show"_a);
  module.def("metal_probe_source", &metal_probe_source);
  module.def(
      "assemble",
      [](const Lowered& lowered, const std::vector<std::string>& flags) {
        Report report = lowered.report;
        std::string cubin;
        {
          const nb::gil_scoped_release without_gil;
          cubin = cuda::compile_cubin(lowered.artifact, lowered.target.architecture, flags, report);
        }
        return std::pair(as_bytes(cubin), report);
      },
      "lowered"_a, "flags"_a);
}

void bind_tuning(nb::module_& module) {
  module.def("enable_cache", &enable_cache);
  module.def("cache_folder", [] { return as_bytes(cache_folder()); });
  module.def("program_key", [](const Program& program, const Options& options) {
    return as_bytes(key_of(with_options(program, options), /*locations=*/false));
  });
  module.def(
      "device_name",
      [](const std::string& target, bool simulate, std::optional<int> index) {
        return device_name({target, simulate}, index);
      },
      "target"_a, "simulate"_a, "index"_a.none(), WithoutGil());
  module.def(
      "device_facts",
      [](const std::string& name, bool simulate, std::optional<int> index, const std::string& dtype) {
        const nb::gil_scoped_release without_gil;
        const auto [target, product, processors] = describe_device({name, simulate}, index);
        const auto best = std::ranges::find_if(target.units, [&](const MatrixUnit* unit) {
          return std::ranges::count(unit->types, dtype_named(dtype), &MatrixUnit::Types::a) != 0;
        });
        const std::string unit = target.blocks_are_tasks      ? "vectors"
                                 : best == target.units.end() ? "fma"
                                                              : (*best)->name;
        return std::tuple(unit, processors, target.shared_bytes, target.max_threads);
      },
      "target"_a, "simulate"_a, "index"_a.none(), "dtype"_a);
  module.def(
      "time_on_gpu",
      [](const nb::callable& run, int count, int device, uintptr_t stream) {
        return cuda::time_runs(cuda::Gpu::get(device), std::bit_cast<void*>(stream), count, [&] {
          const nb::gil_scoped_acquire with_gil;
          run();
        });
      },
      WithoutGil());
}

/// `host` is a dense array of bytes.
uint64_t address_of(nb::handle host) { return CallArguments({host}).arguments().front().address; }

void bind_device_memory(nb::module_& module) {
  nb::class_<DeviceBlock>(module, "DeviceBlock")
      .def_prop_ro("device", [](const DeviceBlock& block) { return to_string(block.device()); })
      .def("read", [](const DeviceBlock& block, nb::handle host) {
        void* to = host_pointer(address_of(host));
        const nb::gil_scoped_release without_gil;
        block.read(to);
      });
  module.def(
      "make_block",
      [](const std::string& target, size_t bytes, nb::handle host) -> DeviceBlock* {
        const void* source = host.is_none() ? nullptr : host_pointer(address_of(host));
        const nb::gil_scoped_release without_gil;
        const Destination destination(target, /*use_device=*/true);
        if (destination.is_vulkan()) return vulkan::make_block(bytes, source).release();
        return destination.is_cuda() ? cuda::make_block(cuda::Gpu::current(), bytes, source).release() : nullptr;
      },
      "target"_a, "bytes"_a, "host"_a.none(), nb::rv_policy::take_ownership);
}

}  // namespace

void bind_kernel(nb::module_& module) {
  bind_report(module);
  bind_lowering(module);
  bind_device_memory(module);
  bind_tuning(module);
  nb::class_<CallableKernel>(module, "Kernel")
      .def(
          "__init__",
          [](CallableKernel* self, const Program& program, const Options& options, const std::string& target,
             bool simulate, const std::vector<std::string>& flags, const std::vector<int64_t>& out_idx,
             const std::optional<std::string>& source) {
            const nb::gil_scoped_release without_gil;
            new (self) CallableKernel(std::make_unique<Kernel>(
                with_options(program, options), CompileSettings{target, simulate, flags, source}, out_idx));
          },
          "program"_a, "options"_a, "target"_a, "simulate"_a, "flags"_a, "out_idx"_a, "source"_a.none())
      .def("__init__",
           [](CallableKernel* self, const nb::bytes& path) {
             const std::string name(path.c_str(), path.size());
             const nb::gil_scoped_release without_gil;
             new (self) CallableKernel(std::make_unique<LoadedKernel>(name));
           })
      .def("save",
           [](const CallableKernel& self, const nb::bytes& path) {
             const std::string name(path.c_str(), path.size());
             const nb::gil_scoped_release without_gil;
             write_bundle(self.kernel().bundle(), name);
           })
      .def(
          "last_edition",
          [](const CallableKernel& self) {
            Bundle bundle = self.kernel().bundle();
            bundle.editions = {bundle.editions.back()};
            return CallableKernel(std::make_unique<LoadedKernel>(std::move(bundle), self.lowered().artifact.name));
          },
          WithoutGil())
      .def("call", &CallableKernel::call)
      .def("plan", &CallableKernel::plan)
      .def("time", &CallableKernel::time)
      .def("time_each", &CallableKernel::time_each)
      .def("outputs_for", &CallableKernel::outputs_for)
      .def_prop_ro("parameters",
                   [](const CallableKernel& self) { return describe_parameters(self.lowered().artifact); })
      .def_prop_ro("sizes", [](const CallableKernel& self) { return describe_sizes(self.lowered().artifact); })
      .def_prop_ro("device", [](const CallableKernel& self) { return to_string(self.kernel().device()); })
      .def_prop_ro("from_cache", [](const CallableKernel& self) { return self.cache().hit; })
      .def_prop_ro("cache_warning", [](const CallableKernel& self) { return as_bytes(self.cache().warning); })
      .def_prop_ro("lowered", &CallableKernel::lowered)
      .def_prop_ro("outputs", &CallableKernel::outputs);
  module.def("gpu_present", &cuda::Gpu::present, WithoutGil());
  module.def("set_package_folders", &cuda::set_package_folders);
}

}  // namespace tegula
