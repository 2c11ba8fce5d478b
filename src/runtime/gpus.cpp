#include "runtime/gpus.h"

#include "runtime/cuda/gpu.h"
#include "runtime/hip/gpu.h"
#include "runtime/vulkan/gpu.h"

namespace tegula {

const Gpu& find_gpu(Device::Kind kind, std::optional<int> index) {
  if (kind == Device::Kind::Cuda) return cuda::gpu(index);
  if (kind == Device::Kind::Hip) return hip::gpu(index);
  if (kind == Device::Kind::Vulkan) return vulkan::gpu();
  internal_error("a GPU was asked for on a device that has none");
}

}  // namespace tegula
