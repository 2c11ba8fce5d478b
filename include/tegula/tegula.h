// Builds, compiles and launches kernels. Link the CMake target tegula::tegula.
#pragma once

#include "tegula/language.h"
#include "tegula/runtime.h"

namespace tegula::v1 {

/// Set these by name, as in `{.target = "cpu"}`: later releases add more.
struct CompileOptions {
  /// As in Python: "auto", "cpu", "cuda", "cuda:sm_80" and so on. If it is empty, $TEGULA_TARGET, else "auto".
  std::string target = {};
  /// The parameters that a call may leave out, to have them allocated and returned. Negative ones count from the end.
  std::vector<int64_t> out_idx = {};
  /// Allows approximate exponentials, logarithms and divisions.
  bool fast_math = false;
  /// Runs CUDA or MSL text on the host, checking for faults.
  bool simulate = false;
  /// More flags for NVRTC or the host's compiler, one word each.
  std::vector<std::string> compile_flags = {};
};

/// Compiles a program, or takes the result from the cache on disk.
Kernel compile(const language::Program& program, const CompileOptions& options = {}, Location where = Location::here());

}  // namespace tegula::v1
