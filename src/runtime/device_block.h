#pragma once

#include <functional>

#include "runtime/argument.h"

namespace tegula {

/// The address of uninitialised memory on a call's GPU, aligned to 256 bytes, that stays good for the work which the
/// call puts in its stream.
using Allocator = std::function<uint64_t(size_t bytes)>;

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
