#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <string>
#include <string_view>

#include "runtime/argument.h"
#include "support/artifact.h"

namespace tegula {

/// What a call must ask and tell PyTorch, which cannot see inside a kernel. The usual answers take no Python frame, and
/// the others are left to `tegula.interop._torch`. Needs the GIL.
class Torch {
 public:
  /// While one lives, tensors answer for themselves. Otherwise a mode, such as that of `torch.set_default_device`,
  /// would run Python code for each question.
  class WithoutModes {
   public:
    explicit WithoutModes(const Torch& torch);
    WithoutModes(const WithoutModes&) = delete;
    WithoutModes& operator=(const WithoutModes&) = delete;
    ~WithoutModes();

   private:
    nanobind::object guard_;
  };

  /// PyTorch must have been imported.
  static const Torch& get();

  bool is_tensor(nanobind::handle object) const;
  bool is_negated(nanobind::handle tensor) const;
  bool needs_gradient(nanobind::handle tensor) const;
  /// Whether its storage holds all of `elements`. FSDP, for one, frees the storage under live tensors.
  bool is_stored(nanobind::handle tensor, const Argument& elements) const;

  /// What `allocate` needs to make a tensor on the device of `neighbour`. Strides count elements.
  nanobind::tuple blueprint(nanobind::handle neighbour, nanobind::handle shape, nanobind::handle strides,
                            std::string_view type) const;
  /// An uninitialised tensor. `device` is that neighbour's.
  nanobind::object allocate(const nanobind::tuple& blueprint, Device device) const;
  uint64_t address_of(nanobind::handle tensor) const;

  /// Who must see a call of an operation. Tracers, transforms and subclasses see only what passes the dispatcher.
  enum class Watcher : uint8_t { None, Autograd, Dispatcher };
  Watcher watcher_of(const nanobind::tuple& arrays) const;

  /// Raises if PyTorch is recording a graph that would lack the kernel, or if an argument has a tangent.
  void check_unwatched(const std::string& kernel, nanobind::handle arguments) const;
  /// Tells autograd that the kernel has written its outputs. `given` has an object for each parameter, null for those
  /// that were `allocated`.
  void note_writes(const Artifact& kernel, std::span<const nanobind::handle> given, nanobind::handle allocated,
                   bool any_needs_gradient) const;

 private:
  /// A property of PyTorch's, or a function that takes no argument but, if it is a method, its object. Going straight
  /// to its C code saves a tenth of a launch's cost.
  class Question {
   public:
    explicit Question(nanobind::object function);
    nanobind::object operator()(nanobind::handle object = {}) const;

   private:
    nanobind::object function_;
    PyCFunction code_ = nullptr;
    const PyGetSetDef* property_ = nullptr;
  };

  Torch();

  bool is_recording() const;
  bool has_tangents() const;

  nanobind::object helpers_;
  nanobind::object tensor_type_, parameter_type_;
  nanobind::dict forward_ad_;  ///< That module's globals.
  Question has_function_mode_, dispatch_modes_, is_tracing_, is_transforming_, is_grad_enabled_;
  nanobind::object increment_versions_;
  Question is_neg_, requires_grad_, storage_of_, offset_of_, address_of_, is_meta_, current_gpu_;
  nanobind::object empty_on_host_, empty_on_gpu_, empty_strided_, empty_keywords_, dtype_named_;
  nanobind::str current_level_, device_;
};

}  // namespace tegula
