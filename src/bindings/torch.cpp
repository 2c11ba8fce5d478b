#include "bindings/torch.h"

#include <nanobind/stl/string.h>

#include <array>

namespace tegula {
namespace {

namespace nb = nanobind;

nb::str interned_name(const char* name) { return nb::steal<nb::str>(PyUnicode_InternFromString(name)); }

nb::object checked(PyObject* result) {
  if (result == nullptr) nb::raise_python_error();
  return nb::steal(result);
}

/// Calls a method that has been looked up already.
nb::object ask(nb::handle method, nb::handle object) {
  return checked(PyObject_CallOneArg(method.ptr(), object.ptr()));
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
      empty_strided_(helpers_.attr("empty_strided")),
      empty_keywords_(nb::make_tuple(interned_name("dtype"), interned_name("device"))),
      dtype_named_(helpers_.attr("dtype_named")),
      requires_grad_(interned_name("requires_grad")),
      current_level_(interned_name("_current_level")),
      device_(interned_name("device")) {}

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

bool Torch::is_tensor(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

bool Torch::is_negated(nb::handle tensor) const { return ask(is_neg_, tensor).is(Py_True); }

bool Torch::needs_gradient(nb::handle tensor) const { return nb::getattr(tensor, requires_grad_).is(Py_True); }

bool Torch::is_stored(nb::handle tensor, const Argument& elements) const {
  if (elements.is_empty()) return true;
  const nb::object storage = ask(storage_of_, tensor);
  const auto first = nb::cast<uint64_t>(ask(start_of_, storage));
  return first != 0 && elements.span().last - first <= nb::cast<uint64_t>(ask(bytes_of_, storage));
}

nb::object Torch::allocate(nb::handle neighbour, nb::handle shape, nb::handle strides, std::string_view type) const {
  const nb::object dtype = ask(dtype_named_, nb::str(type.data(), type.size()));
  const nb::object device = nb::getattr(neighbour, device_);
  const std::array arguments{shape.ptr(), strides.ptr(), dtype.ptr(), device.ptr()};
  return checked(PyObject_Vectorcall(empty_strided_.ptr(), arguments.data(), 2, empty_keywords_.ptr()));
}

void Torch::check_unwatched(const std::string& kernel, nb::handle arguments) const {
  if (nb::cast<int>(dispatch_modes_()) > 0 || is_tracing_().is(Py_True) ||
      nb::cast<int>(nb::getattr(forward_ad_, current_level_)) >= 0) {
    helpers_.attr("check_unwatched")(kernel, arguments);
  }
}

void Torch::note_writes(const Artifact& kernel, std::span<const nb::handle> given, nb::handle allocated,
                        bool any_needs_gradient) const {
  nb::list written;
  for (size_t index = 0; index < given.size(); ++index) {
    if (kernel.parameters[index].written && given[index] && is_tensor(given[index])) written.append(given[index]);
  }
  if (!written.empty()) increment_versions_(written);
  if (!any_needs_gradient || !is_grad_enabled_().is(Py_True)) return;
  nb::list arguments;
  for (const nb::handle object : given) arguments.append(object ? object : nb::none());
  helpers_.attr("block_gradients")(kernel.name, arguments, written, allocated);
}

}  // namespace tegula
