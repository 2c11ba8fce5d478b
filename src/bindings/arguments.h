#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "runtime/argument.h"

namespace tegula {

/// Describes the Python objects of one call: numbers, NumPy arrays, PyTorch tensors and other DLPack arrays. The
/// addresses are good while this and the objects live. Needs the GIL.
class CallArguments {
 public:
  /// A null object is an absent argument.
  explicit CallArguments(std::vector<nanobind::handle> objects);

  /// Fills in an absent argument.
  void supply(size_t index, nanobind::handle object);

  const std::vector<Argument>& arguments() const { return arguments_; }
  /// PyTorch's current stream on the tensors' GPU if one of them is PyTorch's, else the default stream.
  void* stream() const { return stream_.value_or(nullptr); }

 private:
  bool read_directly(nanobind::handle object, Argument& argument);
  void read_exported(nanobind::handle object, Argument& argument);

  std::vector<Argument> arguments_;
  std::optional<void*> stream_;
  std::vector<nanobind::object> capsules_;
};

}  // namespace tegula
