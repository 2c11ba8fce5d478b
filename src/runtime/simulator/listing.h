#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/simulator/prelude/interface.h"
#include "support/artifact.h"
#include "support/error.h"

namespace tegula::simulator {

/// Translates lines of kernel text, counted from 1 after the prelude, back into the user's terms.
class Listing {
 public:
  Listing(std::string_view kernels, const Artifact& artifact);

  /// What the nearest `// file.py:12` comment above the line says.
  SourceLocation where(int line) const;
  std::string name(const Span& buffer) const;
  /// Whether the line loads ahead of the test that decides if the value is wanted.
  bool is_speculative(int line) const;
  /// Whether the line is in a function that kernels call, as MSL text has them.
  bool is_in_helper(int line) const { return line < first_kernel_line_; }
  /// Whether it calls CUDA's `__threadfence`.
  bool has_fences() const { return has_fences_; }
  /// At least the size of all of a thread's arrays.
  size_t local_bytes() const;

 private:
  bool has_fences_;
  int first_kernel_line_ = 0;
  std::vector<std::string> lines_;
  std::vector<std::string> tensors_;
};

}  // namespace tegula::simulator
