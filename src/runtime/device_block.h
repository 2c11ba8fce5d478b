#pragma once

#include "runtime/argument.h"

namespace tegula {

/// Memory that stays on a GPU between calls.
class DeviceBlock {
 public:
  virtual ~DeviceBlock() = default;
  virtual uint64_t address() const = 0;
  virtual Device device() const = 0;
  /// Waits for the kernels that were called before, and copies all of it to the host.
  virtual void read(void* to) const = 0;
};

}  // namespace tegula
