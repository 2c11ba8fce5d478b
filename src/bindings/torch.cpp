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

uint64_t as_number(const nb::object& integer) { return PyLong_AsUnsignedLongLongMask(integer.ptr()); }

}  // namespace

Torch::Question::Question(nb::object function) : function_(std::move(function)) {
  PyObject* object = function_.ptr();
  if (Py_IS_TYPE(object, &PyGetSetDescr_Type)) property_ = reinterpret_cast<PyGetSetDescrObject*>(object)->d_getset;
  const PyMethodDef* definition = Py_IS_TYPE(object, &PyMethodDescr_Type)
                                      ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                                  : PyCFunction_Check(object) ? reinterpret_cast<PyCFunctionObject*>(object)->m_ml
                                                              : nullptr;
  if (definition != nullptr && definition->ml_flags == METH_NOARGS) code_ = definition->ml_meth;
}

nb::object Torch::Question::operator()(nb::handle object) const {
  if (property_ != nullptr) return checked(property_->get(object.ptr(), property_->closure));
  if (code_ == nullptr) return object ? function_(object) : function_();
  return checked(code_(object ? object.ptr() : PyCFunction_GET_SELF(function_.ptr()), nullptr));
}

Torch::Torch()
    : helpers_(nb::module_::import_("tegula.interop._torch")),
      tensor_type_(helpers_.attr("Tensor")),
      parameter_type_(helpers_.attr("Parameter")),
      forward_ad_(helpers_.attr("forward_ad").attr("__dict__")),
      has_function_mode_(helpers_.attr("has_function_mode")),
      dispatch_modes_(helpers_.attr("dispatch_modes")),
      is_tracing_(helpers_.attr("is_tracing")),
      is_transforming_(helpers_.attr("is_transforming")),
      is_grad_enabled_(helpers_.attr("is_grad_enabled")),
      increment_versions_(helpers_.attr("increment_versions")),
      is_neg_(tensor_type_.attr("is_neg")),
      requires_grad_(tensor_type_.attr("requires_grad")),
      storage_of_(tensor_type_.attr("untyped_storage")),
      offset_of_(tensor_type_.attr("storage_offset")),
      address_of_(tensor_type_.attr("data_ptr")),
      is_meta_(tensor_type_.attr("is_meta")),
      current_gpu_(helpers_.attr("current_gpu")),
      empty_on_host_(helpers_.attr("empty_on_host")),
      empty_on_gpu_(helpers_.attr("empty_on_gpu")),
      empty_strided_(helpers_.attr("empty_strided")),
      empty_keywords_(nb::make_tuple(interned_name("dtype"), interned_name("device"))),
      dtype_named_(helpers_.attr("dtype_named")),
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

bool Torch::is_negated(nb::handle tensor) const { return is_neg_(tensor).is(Py_True); }

bool Torch::needs_gradient(nb::handle tensor) const { return requires_grad_(tensor).is(Py_True); }

bool Torch::is_stored(nb::handle tensor, const Argument& elements) const {
  if (elements.is_empty()) return true;
  const uint64_t first = elements.address - as_number(offset_of_(tensor)) * elements.element_bytes;
  return first != 0 && elements.span().last - first <= static_cast<uint64_t>(nb::len(storage_of_(tensor)));
}

bool Torch::is_recording() const { return as_number(dispatch_modes_()) > 0 || is_tracing_().is(Py_True); }

bool Torch::has_tangents() const { return nb::cast<int>(forward_ad_[current_level_]) >= 0; }

Torch::Watcher Torch::watcher_of(const nb::tuple& arrays) const {
  if (is_recording() || is_transforming_().is(Py_True)) return Watcher::Dispatcher;
  bool has_gradients = false;
  for (const nb::handle array : arrays) {
    if (!is_tensor(array)) continue;
    if (!array.type().is(tensor_type_) && !array.type().is(parameter_type_)) return Watcher::Dispatcher;
    has_gradients = has_gradients || needs_gradient(array);
  }
  if (is_tensor(arrays[0]) && is_meta_(arrays[0]).is(Py_True)) return Watcher::Dispatcher;
  return has_gradients && is_grad_enabled_().is(Py_True) ? Watcher::Autograd : Watcher::None;
}

nb::tuple Torch::blueprint(nb::handle neighbour, nb::handle shape, nb::handle strides, std::string_view type) const {
  return nb::make_tuple(shape, strides, dtype_named_(nb::str(type.data(), type.size())),
                        nb::getattr(neighbour, device_));
}

nb::object Torch::allocate(const nb::tuple& blueprint, Device device) const {
  PyObject* const* arguments = PySequence_Fast_ITEMS(blueprint.ptr());
  // Those that compiled graphs use go past the dispatcher, but know only the host and the current GPU.
  const bool is_near = device.has_streams() ? nb::cast<int>(current_gpu_()) == device.index : device == Device{};
  if (const nb::object& quick = device.has_streams() ? empty_on_gpu_ : empty_on_host_; is_near && !quick.is_none())
    return checked(PyObject_Vectorcall(quick.ptr(), arguments, 3, nullptr));
  return checked(PyObject_Vectorcall(empty_strided_.ptr(), arguments, 2, empty_keywords_.ptr()));
}

uint64_t Torch::address_of(nb::handle tensor) const { return as_number(address_of_(tensor)); }

void Torch::check_unwatched(const std::string& kernel, nb::handle arguments) const {
  if (is_recording() || has_tangents()) helpers_.attr("check_unwatched")(kernel, arguments);
}

void Torch::note_writes(const Artifact& kernel, std::span<const nb::handle> given, nb::handle allocated,
                        bool any_needs_gradient) const {
  const auto is_written = [&](size_t index) {
    return kernel.parameters[index].written && given[index] && is_tensor(given[index]);
  };
  Py_ssize_t count = 0;
  for (size_t index = 0; index < given.size(); ++index) count += is_written(index);
  const nb::object written = checked(PyTuple_New(count));
  for (size_t index = 0, place = 0; index < given.size(); ++index) {
    if (is_written(index)) PyTuple_SET_ITEM(written.ptr(), place++, given[index].inc_ref().ptr());
  }
  if (count > 0) checked(PyObject_CallOneArg(increment_versions_.ptr(), written.ptr()));
  if (!any_needs_gradient || !is_grad_enabled_().is(Py_True)) return;
  nb::list arguments;
  for (const nb::handle object : given) arguments.append(object ? object : nb::none());
  helpers_.attr("block_gradients")(kernel.name, arguments, written, allocated);
}

}  // namespace tegula
