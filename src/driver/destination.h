#pragma once

#include <string>

#include "target/target.h"

namespace tegula {

namespace cuda {
class Gpu;
}

/// The user's choice of target, checked, with the spellings of other compilers translated.
class Destination {
 public:
  /// Takes "auto" or a target's name. An "auto" that may not `use_device` means CUDA, and one that may
  /// means the best device present. Throws Error for an unknown name.
  Destination(std::string name, bool use_device);

  bool is_cuda() const { return name_.starts_with("cuda"); }
  bool is_metal() const { return name_ == "metal" || name_ == "metal4"; }
  bool is_vulkan() const { return name_.starts_with("vulkan"); }
  /// The target for that device, or for none. Throws UnsupportedError if the device cannot run it.
  Target target(const cuda::Gpu* gpu) const;

 private:
  std::string name_;
  bool use_device_;
  bool forces_wmma_ = false;
};

/// What NVRTC calls a device's own architecture.
std::string architecture_of(const cuda::Gpu& gpu);

}  // namespace tegula
