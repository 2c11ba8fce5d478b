#include "driver/device.h"

#include "driver/backend.h"
#include "runtime/cuda/gpu.h"
#include "runtime/identity.h"
#include "runtime/metal/gpu.h"
#include "runtime/thread_pool.h"
#include "runtime/vulkan/gpu.h"

namespace tegula {

DeviceDescription describe_device(const CompileSettings& settings, std::optional<int> index) {
  const Destination destination(settings.target, !settings.simulate);
  const auto described = [](const Target& target, const std::string& product, int processors) {
    return DeviceDescription{target, text("{} on {}", target.name, product), processors};
  };
  if (destination.is_cuda() && !settings.simulate) {
    const cuda::Gpu& gpu = index ? cuda::Gpu::get(*index) : cuda::Gpu::current();
    return described(destination.target(&gpu), text("{} ({} processors)", gpu.name(), gpu.processors), gpu.processors);
  }
  const Target target = destination.target(nullptr);
  if (destination.is_metal() && !settings.simulate) {
    std::string obstacle;
    return described(usable_target(target, false, obstacle), metal::device_name(), 0);
  }
  if (destination.is_vulkan()) return described(target, vulkan::description().name, 0);
  return described(target, text("{} ({} threads)", processor_name(), worker_count()), worker_count());
}

}  // namespace tegula
