#pragma once

#include <string>

#include "target/opaque_units.h"

namespace tegula::vulkan {

struct Description {
  std::string name;
  std::string identity;  ///< Changes when compiled pipelines no longer fit: the device, the driver and its version.
  bool is_software = false;
  VulkanLimits limits;
};

}  // namespace tegula::vulkan
