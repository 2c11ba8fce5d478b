#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <vector>

#include "bindings/torch.h"
#include "runtime/argument.h"
#include "runtime/device_block.h"

namespace tegula {

/// Describes the Python objects of one call: numbers, NumPy arrays, PyTorch tensors and other DLPack arrays. The
/// addresses are good while this and the objects live. Needs the GIL.
class CallArguments {
 public:
  /// A null object is an absent argument.
  explicit CallArguments(std::span<const nanobind::handle> objects);
  CallArguments(const CallArguments&) = delete;
  CallArguments& operator=(const CallArguments&) = delete;
  ~CallArguments();

  /// Fills in an absent argument.
  void supply(size_t index, nanobind::handle object);
  /// Makes the arguments those of `views`, at this call's addresses. The last `results` stay last, and the numbers of
  /// `views` come between them and the others.
  void view_as(const std::vector<Argument>& views, size_t results);

  const std::vector<Argument>& arguments() const { return arguments_; }
  /// Null unless some tensor is PyTorch's.
  const Torch* torch() const { return torch_; }
  bool any_needs_gradient() const { return any_needs_gradient_; }
  /// The current stream on the tensors' GPU: PyTorch's if one of them is PyTorch's, else CuPy's if one is CuPy's, else
  /// the default stream.
  void* stream() const { return stream_.value_or(nullptr); }
  /// PyTorch's if a tensor is PyTorch's and on a GPU, so that a CUDA graph's pool holds the workspaces; else empty. It
  /// takes the GIL for itself.
  Allocator allocator();
  /// Follows the launch, without the GIL. Waits if an array's owner could otherwise read or reuse it too soon.
  void finish(std::string_view kernel) const;

 private:
  bool read_directly(nanobind::handle object, Argument& argument);
  void read_torch(nanobind::handle object, Argument& argument);
  void check_torch(nanobind::handle object, Argument& argument);
  void join_cupy(nanobind::handle object);
  void read_exported(nanobind::handle object, Argument& argument);

  std::vector<Argument> arguments_;
  std::optional<void*> stream_;
  const Torch* torch_ = nullptr;
  bool any_needs_gradient_ = false;
  nanobind::handle on_torch_gpu_;  ///< A tensor of PyTorch's that is on a GPU, if there is one,
  Device torch_gpu_;               ///< and that GPU.
  bool must_wait_ = false;
  std::vector<nanobind::object> kept_;  ///< Capsules and workspaces.
};

}  // namespace tegula
