#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "bindings/arguments.h"
#include "bindings/parts.h"
#include "driver/kernel.h"
#include "runtime/export/loaded_kernel.h"

namespace tegula {
namespace {

using Objects = std::span<const nb::handle>;

Objects items_of(const nb::tuple& tuple) {
  static_assert(sizeof(nb::handle) == sizeof(void*));
  return {reinterpret_cast<const nb::handle*>(PySequence_Fast_ITEMS(tuple.ptr())), tuple.size()};
}

Shape element_strides(const Argument& tensor) {
  Shape strides = tensor.byte_strides;
  for (int64_t& stride : strides) stride /= tensor.element_bytes;
  return strides;
}

nb::tuple as_tuple(const Shape& sizes) { return nb::tuple(nb::cast(sizes)); }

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

/// An uninitialised tensor in the library of the inputs. `torch` is null unless one of them is PyTorch's.
nb::object allocate(const Argument& wanted, const std::vector<nb::handle>& inputs, Device device, const Torch* torch) {
  const Shape strides = element_strides(wanted);
  const std::string_view type = name_of(wanted.type.value_or(DType::UInt8));
  if (std::ranges::any_of(strides, [](int64_t stride) { return stride < 0; }))
    throw Error({}, "out_idx cannot allocate an output with the strides {}", nb::repr(as_tuple(strides)).c_str());
  if (torch != nullptr && std::ranges::all_of(inputs, [&](nb::handle input) { return torch->is_tensor(input); }))
    return torch->allocate(torch->blueprint(inputs.front(), as_tuple(wanted.shape), as_tuple(strides), type), device);
  static nb::handle in_python;
  if (!in_python) in_python = nb::object(nb::module_::import_("tegula.interop._outputs").attr("allocate")).release();
  return in_python(inputs, to_string(device), wanted.shape, strides, type);
}

void log_slow_call(const std::string& message) {
  const nb::gil_scoped_acquire with_gil;
  nb::module_::import_("tegula._settings").attr("logger").attr("warning")("%s; see its report", message);
}

/// A kernel that takes Python objects and allocates some of its outputs.
class CallableKernel {
 public:
  explicit CallableKernel(std::unique_ptr<Kernel> compiled)
      : lowered_(compiled->lowered()),
        cache_(compiled->cache()),
        passed_over_(compiled->destination().passed_over()),
        kernel_(std::move(compiled)) {
    kernel_->on_slow_call = log_slow_call;
  }
  explicit CallableKernel(std::unique_ptr<LoadedKernel> loaded)
      : lowered_{{.name = loaded->artifact().target}, loaded->artifact(), loaded->report()},
        kernel_(std::move(loaded)) {
    kernel_->on_slow_call = log_slow_call;
  }

  const Lowered& lowered() const { return lowered_; }
  const CacheOutcome& cache() const { return cache_; }
  const std::string& passed_over() const { return passed_over_; }
  const Executable& kernel() const { return *kernel_; }
  const std::vector<size_t>& outputs() const { return kernel_->outputs(); }

  nb::object call(const nb::tuple& given, nb::handle keywords) {
    if (keywords && nb::len(keywords) > 0) {
      throw Error({}, "{}() takes its arguments by position, but got `{}=`", lowered().artifact.name,
                  nb::str(*keywords.begin()).c_str());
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
      launches.append(nb::make_tuple(as_text(launch.entry), launch.blocks.evaluate(binding.symbols), launch.threads));
    }
    return nb::make_tuple(as_text(artifact.source), Shape(binding.words.begin(), binding.words.end()), workspaces,
                          launches, failures);
  }

  /// Takes an object for every parameter, and gives each dynamic size and integer scalar by name.
  nb::dict symbols(const nb::tuple& all) const {
    const CallArguments call(every_object(all));
    const Artifact& artifact = lowered().artifact;
    const Binding binding = bind_arguments(artifact, call.arguments());
    nb::dict values;
    for (size_t index = 0; index < artifact.symbols.size(); ++index) {
      values[artifact.symbols[index].name.c_str()] = binding.symbols[index];
    }
    return values;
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
  /// Calls `use` without the GIL, and returns the outputs that were allocated for it. An input that is also an
  /// output is copied first, if the kernel needs that.
  template <class Use>
  nb::object with_arguments(const nb::tuple& given, const Use& use) const {
    check_count(given);
    // The caller's own tuple serves until an object is added or replaced.
    std::vector<nb::handle> changed = outputs().empty() ? std::vector<nb::handle>() : spread(given);
    std::vector<nb::object> copies;
    while (true) {
      const Objects objects = changed.empty() ? items_of(given) : changed;
      try {
        CallArguments arguments(objects);
        const Artifact& artifact = lowered().artifact;
        const Torch* torch = arguments.torch();
        if (torch != nullptr) torch->check_unwatched(artifact.name, given);
        nb::object result = outputs().empty() ? nb::none() : allocate_outputs(objects, arguments);
        {
          const nb::gil_scoped_release without_gil;
          use(arguments);
          arguments.finish(artifact.name);
        }
        if (torch != nullptr) torch->note_writes(artifact, objects, result, arguments.any_needs_gradient());
        return result;
      } catch (const OverwrittenInput& clash) {
        if (changed.empty()) changed = spread(given);
        nb::handle& input = changed[clash.parameter];
        copies.push_back(nb::module_::import_("tegula.interop._arrays").attr("copy")(input));
        if (copies.back().is(input)) throw;
        input = copies.back();
      }
    }
  }

  Objects every_object(const nb::tuple& all) const {
    if (all.size() != lowered().artifact.parameters.size()) internal_error("a parameter has no argument");
    return items_of(all);
  }

  bool is_output(size_t index) const { return std::ranges::count(outputs(), index) != 0; }

  void check_count(const nb::tuple& given) const {
    const Artifact& artifact = lowered().artifact;
    if (given.size() == artifact.parameters.size() - outputs().size()) return;
    std::vector<std::string> names;
    for (size_t index = 0; index < artifact.parameters.size(); ++index) {
      if (!is_output(index)) names.push_back(text("`{}`", artifact.parameters[index].name));
    }
    const Error error({}, "{}() takes {} argument{} ({}), but got {}", artifact.name, names.size(),
                      names.size() == 1 ? "" : "s", join(names), given.size());
    throw outputs().empty() ? error : error.hint("the outputs that the kernel allocates are left out of the call");
  }

  /// One object for each parameter, null for an output.
  std::vector<nb::handle> spread(const nb::tuple& given) const {
    std::vector<nb::handle> objects(lowered().artifact.parameters.size());
    for (size_t index = 0, next = 0; index < objects.size(); ++index) {
      if (!is_output(index)) objects[index] = given[next++];
    }
    return objects;
  }

  nb::object allocate_outputs(Objects objects, CallArguments& arguments) const {
    const Artifact& artifact = lowered().artifact;
    const Binding binding = bind_arguments(artifact, arguments.arguments());
    std::vector<nb::handle> inputs;
    inputs.reserve(objects.size());
    for (size_t index = 0; index < objects.size(); ++index) {
      if (arguments.arguments()[index].kind == Argument::Kind::Tensor) inputs.push_back(objects[index]);
    }
    const Device device = inputs.empty() ? kernel_->device() : binding.device;
    nb::list results;
    for (const size_t index : outputs()) {
      const nb::object output =
          allocate(tensor_for(artifact.parameters[index], binding.symbols), inputs, device, arguments.torch());
      arguments.supply(index, output);
      results.append(output);
    }
    return outputs().size() == 1 ? nb::object(results[0]) : nb::object(results);
  }

  Lowered lowered_;
  CacheOutcome cache_;
  std::string passed_over_;
  std::unique_ptr<Executable> kernel_;
};

/// A kernel's `call`, as a function of Python's own kind. It takes the caller's tuple as it is, where nanobind would
/// unpack it and build another.
nb::object call_of(nb::pointer_and_handle<CallableKernel> kernel) {
  static constexpr PyCFunctionWithKeywords kCall = [](PyObject* self, PyObject* given, PyObject* keywords) {
    try {
      return nb::inst_ptr<CallableKernel>(self)->call(nb::borrow<nb::tuple>(given), keywords).release().ptr();
    } catch (...) {  // Only a function of nanobind's translates exceptions.
      return PyObject_CallNoArgs(
          nb::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); }).ptr());
    }
  };
  static PyMethodDef definition{"call", std::bit_cast<PyCFunction>(kCall), METH_VARARGS | METH_KEYWORDS};
  return nb::steal(PyCFunction_New(&definition, kernel.h.ptr()));
}

/// A base for Python classes. Calling one of their objects calls its `_call`, with no Python frame or descriptor
/// between.
nb::object forwarder_type() {
  static PyObject* const name = PyUnicode_InternFromString("_call");
  constexpr ternaryfunc kForward = [](PyObject* self, PyObject* given, PyObject* keywords) -> PyObject* {
    const nb::object function = nb::steal(PyObject_GetAttr(self, name));
    return function ? PyObject_Call(function.ptr(), given, keywords) : nullptr;
  };
  std::array<PyType_Slot, 2> slots{{{Py_tp_call, std::bit_cast<void*>(kForward)}}};
  PyType_Spec spec{"tegula._core.Forwarder", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                   slots.data()};
  return nb::steal(PyType_FromSpec(&spec));
}

}  // namespace

void bind_kernel(nb::module_& module) {
  module.attr("Forwarder") = forwarder_type();
  nb::class_<CallableKernel>(module, "Kernel")
      .def(
          "__init__",
          [](CallableKernel* self, const Program& program, const Options& options, const std::string& target,
             bool simulate, const std::vector<std::string>& flags, const std::vector<int64_t>& out_idx,
             const decltype(CompileSettings::edit)& edit) {
            const nb::gil_scoped_release without_gil;
            new (self) CallableKernel(std::make_unique<Kernel>(
                with_options(program, options), CompileSettings{target, simulate, flags, edit}, out_idx));
          },
          "program"_a, "options"_a, "target"_a, "simulate"_a, "flags"_a, "out_idx"_a, "edit"_a.none())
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
      .def_prop_ro("call", call_of)
      .def("plan", &CallableKernel::plan)
      .def("symbols", &CallableKernel::symbols)
      .def("time", &CallableKernel::time)
      .def("time_each", &CallableKernel::time_each)
      .def("outputs_for", &CallableKernel::outputs_for)
      .def_prop_ro("parameters",
                   [](const CallableKernel& self) { return describe_parameters(self.lowered().artifact); })
      .def_prop_ro("sizes", [](const CallableKernel& self) { return describe_sizes(self.lowered().artifact); })
      .def_prop_ro("device", [](const CallableKernel& self) { return to_string(self.kernel().device()); })
      .def_prop_ro("passed_over", [](const CallableKernel& self) { return as_bytes(self.passed_over()); })
      .def_prop_ro("from_cache", [](const CallableKernel& self) { return self.cache().hit; })
      .def_prop_ro("cache_warning", [](const CallableKernel& self) { return as_bytes(self.cache().warning); })
      .def_prop_ro("report", [](const CallableKernel& self) { return self.kernel().report(); })
      .def_prop_ro("executable", &CallableKernel::kernel)
      .def_prop_ro("lowered", &CallableKernel::lowered)
      .def_prop_ro("outputs", &CallableKernel::outputs);
}

}  // namespace tegula
