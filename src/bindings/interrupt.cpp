#include <pthread.h>

#include <atomic>
#include <memory>

#include "bindings/parts.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace tegula {
namespace {

struct StopFlag {
  std::shared_ptr<std::atomic<bool>> is_set = std::make_shared<std::atomic<bool>>(false);
};

thread_local std::shared_ptr<std::atomic<bool>> heeded;
unsigned long main_thread = 0;

/// Only the main thread takes the GIL. Python ends any other that asks for it during the interpreter's exit.
void check() {
  if (heeded && *heeded) throw Error({}, "it was stopped");
  if (PyThread_get_thread_ident() != main_thread) return;
  const nb::gil_scoped_acquire with_gil;
  if (PyErr_CheckSignals() != 0) nb::raise_python_error();
}

}  // namespace

void bind_interrupts(nb::module_& module) {
  main_thread = nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  set_interrupt_check(check);
  nb::class_<StopFlag>(module, "StopFlag")
      .def(nb::init<>())
      .def("heed", [](const StopFlag& flag) { heeded = flag.is_set; })
      .def("set", [](const StopFlag& flag) { *flag.is_set = true; });
}

}  // namespace tegula
