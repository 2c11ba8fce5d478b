#pragma once

#include <optional>
#include <string>

#include "driver/kernel.h"

namespace tegula {

struct DeviceDescription {
  Target target;
  std::string name;    ///< The target in full and the product.
  int processors = 0;  ///< A GPU's multiprocessors or the host's threads; 0 if the device does not tell.
};

/// The device that would run a kernel: the GPU of that index, or the current one, or the host.
DeviceDescription describe_device(const CompileSettings& settings, std::optional<int> index);

}  // namespace tegula
