#include <nanobind/nanobind.h>

NB_MODULE(_core, module) { module.doc() = "Internal: Tegula's compiler and runtimes."; }
