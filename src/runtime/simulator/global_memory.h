#pragma once

#include <string>
#include <vector>

#include "runtime/argument.h"
#include "runtime/simulator/history.h"

namespace tegula::simulator {

/// What is known of global memory during one call.
struct GlobalMemory {
  struct Tensor {
    Shape shape;
    Shape strides;  ///< In elements.
    int element_bits = 0;
    bool starts_unwritten = false;  ///< It is a workspace, or an output that the call allocated.

    /// "[3, 5]", for the element at a byte.
    std::string element_at(int64_t offset) const;
  };

  /// Null for a tensor that the kernel made from an address.
  const Tensor* tensor_of(const Span& span) const { return span.origin < 0 ? &tensors[-1 - span.origin] : nullptr; }

  std::vector<Tensor> tensors;  ///< The parameters, then the workspaces.
  History history{Space::Global};
};

}  // namespace tegula::simulator
