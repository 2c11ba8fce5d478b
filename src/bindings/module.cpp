// The extension's entry point.
#include "bindings/parts.h"
#include "support/error.h"

namespace tegula {
namespace {

/// Makes a Python exception class, and has `Failure` raise it. Later classes are tried first.
template <class Failure>
nb::handle bind_error(nb::module_& module, const char* name, const char* description, nb::handle base) {
  PyObject* type = PyErr_NewExceptionWithDoc(text("tegula.{}", name).c_str(), description, base.ptr(), nullptr);
  if (type == nullptr) nb::raise_python_error();
  module.attr(name) = nb::handle(type);
  const auto translate = [](const std::exception_ptr& thrown, void* python_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& failure) {
      PyErr_SetObject(static_cast<PyObject*>(python_type), as_text(failure.what()).ptr());
    }
  };
  nb::register_exception_translator(translate, type);
  return type;
}

}  // namespace
}  // namespace tegula

NB_MODULE(_core, module) {
  using namespace tegula;
  module.doc() = "Internal: Tegula's compiler and runtimes.";
  // Kernels and programs may live until the interpreter ends, in a user's globals or caches.
  nb::set_leak_warnings(false);
  const nb::handle error = bind_error<Error>(module, "Error", "A mistake in a program or in a call.", PyExc_Exception);
  bind_error<UnsupportedError>(module, "UnsupportedError",
                               "A feature or resource that the target or the machine lacks.", error);
  bind_builder(module);
  bind_statements(module);
  bind_report(module);
  bind_lowering(module);
  bind_devices(module);
  bind_kernel(module);
  bind_shortcuts(module);
  bind_inspection(module);
  bind_interrupts(module);
}
