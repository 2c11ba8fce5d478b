#include "driver/device.h"

#include "driver/backend.h"
#include "runtime/gpus.h"
#include "runtime/identity.h"
#include "runtime/metal/gpu.h"
#include "runtime/thread_pool.h"

namespace tegula {

DeviceDescription describe_device(const CompileSettings& settings, std::optional<int> index) {
  const Destination destination(settings.target, !settings.simulate);
  const auto described = [](const Target& target, const std::string& product, int processors) {
    return DeviceDescription{target, text("{} on {}", target.name, product), processors};
  };
  if (const Gpu* gpu = destination.gpu(index)) {
    const std::string size = gpu->processors > 0 ? text(" ({} processors)", gpu->processors) : "";
    return described(destination.target(gpu), gpu->name() + size, gpu->processors);
  }
  const Target target = destination.target(nullptr);
  if (destination.is_metal() && !settings.simulate) {
    std::string obstacle;
    return described(usable_target(target, false, obstacle), metal::device_name(), 0);
  }
  if (destination.is_vulkan()) return described(target, find_gpu(Device::Kind::Vulkan).name(), 0);
  return described(target, text("{} ({} threads)", processor_name(), worker_count()), worker_count());
}

}  // namespace tegula
