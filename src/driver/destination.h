#pragma once

#include <optional>
#include <string>

#include "runtime/gpu.h"
#include "target/target.h"

namespace tegula {

/// The user's choice of target, checked, with the spellings of other compilers translated.
class Destination {
 public:
  /// Takes "auto" or a target's name. An "auto" that may not `use_device` means CUDA, and one that may
  /// means the best device present. Throws Error for an unknown name.
  Destination(std::string name, bool use_device);

  bool is_cuda() const { return name_.starts_with("cuda"); }
  bool is_hip() const { return name_ == "hip" || name_.starts_with("hip:"); }
  bool is_metal() const { return name_ == "metal" || name_ == "metal4"; }
  bool is_vulkan() const { return name_.starts_with("vulkan"); }
  /// Why "auto" did not choose a GPU of NVIDIA's or AMD's that is there; else empty.
  const std::string& passed_over() const { return passed_over_; }
  /// The GPU of that index, or the current one. Null if the kernel's memory is the host's.
  const Gpu* gpu(std::optional<int> index = std::nullopt) const;
  /// The target for that device, or for none. Throws UnsupportedError if the device cannot run it.
  Target target(const Gpu* gpu) const;

 private:
  std::string name_;
  std::string passed_over_;
  bool use_device_;
  std::string units_;  ///< The suffix that asks for other matrix units, if any.
  bool stands_in_ = false;
};

}  // namespace tegula
