#include "bindings/torch.h"

#include <nanobind/stl/string.h>

namespace tegula {
namespace {

namespace nb = nanobind;

nb::str interned_name(const char* name) { return nb::steal<nb::str>(PyUnicode_InternFromString(name)); }

/// Calls a method that has been looked up already.
nb::object ask(nb::handle method, nb::handle object) {
  PyObject* answer = PyObject_CallOneArg(method.ptr(), object.ptr());
  if (answer == nullptr) nb::raise_python_error();
  return nb::steal(answer);
}

}  // namespace

Torch::Torch()
    : helpers_(nb::module_::import_("tegula.interop._torch")),
      tensor_type_(helpers_.attr("Tensor")),
      forward_ad_(helpers_.attr("forward_ad")),
      has_function_mode_(helpers_.attr("has_function_mode")),
      dispatch_modes_(helpers_.attr("dispatch_modes")),
      is_tracing_(helpers_.attr("is_tracing")),
      is_grad_enabled_(helpers_.attr("is_grad_enabled")),
      increment_versions_(helpers_.attr("increment_versions")),
      is_neg_(tensor_type_.attr("is_neg")),
      storage_of_(tensor_type_.attr("untyped_storage")),
      start_of_(helpers_.attr("Storage").attr("data_ptr")),
      bytes_of_(helpers_.attr("Storage").attr("nbytes")),
      requires_grad_(interned_name("requires_grad")),
      current_level_(interned_name("_current_level")) {}

/// Importing may release the GIL, and a guarded static would then deadlock with another thread's first call.
const Torch& Torch::get() {
  static const Torch* torch = nullptr;
  if (torch == nullptr) torch = new Torch;
  return *torch;
}

Torch::WithoutModes::WithoutModes(const Torch& torch) {
  if (!torch.has_function_mode_().is(Py_True)) return;
  guard_ = torch.helpers_.attr("without_function_modes")();
  guard_.attr("__enter__")();
}

Torch::WithoutModes::~WithoutModes() {
  if (guard_) Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
}

bool Torch::is_negated(nb::handle tensor) const { return ask(is_neg_, tensor).is(Py_True); }

bool Torch::needs_gradient(nb::handle tensor) const { return nb::getattr(tensor, requires_grad_).is(Py_True); }

bool Torch::is_stored(nb::handle tensor, const Argument& elements) const {
  if (elements.is_empty()) return true;
  const nb::object storage = ask(storage_of_, tensor);
  const auto first = nb::cast<uint64_t>(ask(start_of_, storage));
  return first != 0 && elements.span().last - first <= nb::cast<uint64_t>(ask(bytes_of_, storage));
}

void Torch::check_unwatched(const std::string& kernel, nb::handle arguments) const {
  if (nb::cast<int>(dispatch_modes_()) > 0 || is_tracing_().is(Py_True) ||
      nb::cast<int>(nb::getattr(forward_ad_, current_level_)) >= 0) {
    helpers_.attr("check_unwatched")(kernel, arguments);
  }
}

void Torch::note_writes(const Artifact& kernel, std::span<const nb::handle> given, nb::handle allocated,
                        bool any_needs_gradient) const {
  const auto is_written = [&](size_t index) {
    return kernel.parameters[index].written && given[index] &&
           PyObject_TypeCheck(given[index].ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
  };
  nb::list written;
  for (size_t index = 0; index < given.size(); ++index) {
    if (is_written(index)) written.append(given[index]);
  }
  if (written.size() > 0) increment_versions_(written);
  if (!any_needs_gradient || !is_grad_enabled_().is(Py_True)) return;
  nb::list arguments;
  for (const nb::handle object : given) arguments.append(object ? object : nb::none());
  helpers_.attr("block_gradients")(kernel.name, arguments, written, allocated);
}

}  // namespace tegula
