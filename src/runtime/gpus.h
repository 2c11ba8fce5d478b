// Finds a Gpu in its vendor's folder.
#pragma once

#include <optional>

#include "runtime/gpu.h"

namespace tegula {

/// The GPU of that kind and index, or without an index the one that this thread is using. Throws UnsupportedError,
/// saying what is missing, if there is none.
const Gpu& find_gpu(Device::Kind kind, std::optional<int> index = std::nullopt);
inline const Gpu& find_gpu(const Device& device) { return find_gpu(device.kind, device.index); }

}  // namespace tegula
