#include "driver/destination.h"

#include <algorithm>
#include <array>

#include "runtime/cuda/gpu.h"
#include "runtime/gpus.h"
#include "runtime/metal/gpu.h"
#include "runtime/vulkan/gpu.h"
#include "support/error.h"

namespace tegula {
namespace {

constexpr int kOldestCapability = 80;

/// Empty unless the GPU is too old.
std::string age_of(const Gpu& gpu) {
  if (gpu.generation >= kOldestCapability) return "";
  return text("{} is an {} device ({}), and the oldest that Tegula supports is sm_{}", to_string(gpu.device),
              gpu.architecture, gpu.name(), kOldestCapability);
}

const char* best_present(std::string& passed_over) {
  const bool has_cuda = cuda::gpu_count() > 0;
  const std::string obstacle = has_cuda ? age_of(find_gpu(Device::Kind::Cuda)) : cuda::driver_trouble();
  if (has_cuda && obstacle.empty()) return "cuda";
  if (!obstacle.empty()) passed_over = "not cuda, as " + obstacle;
  if (metal::present()) return "metal4";
  return vulkan::has_hardware() ? "vulkan" : "cpu";
}

}  // namespace

Destination::Destination(std::string name, bool use_device) : name_(std::move(name)), use_device_(use_device) {
  constexpr std::string_view kArchitectureFlag = "cuda -arch=";
  constexpr std::array kPlanned{"hip", "webgpu", "cutedsl"};
  if (name_ == "auto") name_ = use_device ? best_present(passed_over_) : "cuda";
  if (name_ == "c" || name_ == "llvm") name_ = "cpu";
  if (name_.starts_with(kArchitectureFlag)) name_ = "cuda:" + name_.substr(kArchitectureFlag.size());
  forces_wmma_ = is_cuda() && name_.ends_with("+wmma");
  if (forces_wmma_) name_.resize(name_.rfind('+'));
  if (is_vulkan()) name_ = Target::named(name_).name;

  const char* const choices =
      "the targets are auto, cpu, vulkan, metal, metal4, cuda, and cuda:sm_XX such as cuda:sm_80 or cuda:sm_90a";
  if (std::ranges::any_of(kPlanned, [&](const char* kind) { return name_.starts_with(kind); })) {
    throw UnsupportedError({}, "the target `{}` is not supported", name_).hint(choices);
  }
  if (name_ != "cpu" && !is_metal() && !is_vulkan() && name_ != "cuda" && !name_.starts_with("cuda:"))
    throw Error({}, "unknown target `{}`", name_).hint(choices);
}

const Gpu* Destination::gpu(std::optional<int> index) const {
  if (!use_device_ || !(is_cuda() || is_vulkan())) return nullptr;
  return &find_gpu(is_cuda() ? Device::Kind::Cuda : Device::Kind::Vulkan, index);
}

Target Destination::target(const Gpu* gpu) const {
  if (is_vulkan() && use_device_) return vulkan_target(name_, vulkan::description().limits);
  const std::string suffix = forces_wmma_ ? "+wmma" : "";
  if (gpu == nullptr) return Target::named((name_ == "cuda" ? "cuda:sm_90a" : name_) + suffix);
  if (const std::string age = age_of(*gpu); !age.empty()) throw UnsupportedError({}, "{}", age);
  const std::string& own = gpu->architecture;
  Target target = Target::named((name_ == "cuda" ? "cuda:" + own : name_) + suffix);
  // Text for a plain architecture compiles for every later one; text for one that ends in a letter does not.
  const std::string& wanted = target.architecture;
  const bool is_plain = wanted.back() <= '9';
  if (wanted != own && !(is_plain && std::stoi(wanted.substr(wanted.find('_') + 1)) <= gpu->generation)) {
    throw UnsupportedError({}, "{} is an {} device, and cannot run code for {}", to_string(gpu->device), own, wanted)
        .hint("target=\"cuda\" takes the device's own architecture");
  }
  target.shared_bytes = std::min<int64_t>(target.shared_bytes, gpu->shared_bytes);
  target.processors = gpu->processors;
  return target;
}

}  // namespace tegula
