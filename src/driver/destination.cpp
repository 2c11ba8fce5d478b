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

constexpr int kOldestCapability = 75;

/// Empty unless the GPU is too old.
std::string age_of(const Gpu& gpu) {
  if (gpu.generation >= kOldestCapability) return "";
  return text("{} is an {} device ({}), and the oldest that Tegula supports is sm_{}", to_string(gpu.device),
              gpu.architecture, gpu.name(), kOldestCapability);
}

/// Text for a plain architecture compiles for every later one. Text for one that ends in a letter does not, except
/// among the consumer Blackwells.
bool can_compile_for(const Target& target, const Gpu& gpu) {
  const std::string& wanted = target.architecture;
  if (wanted == gpu.architecture) return true;
  const int capability = std::stoi(wanted.substr(wanted.find('_') + 1));
  return wanted.back() <= '9' ? capability <= gpu.generation : capability / 10 == 12 && gpu.generation / 10 == 12;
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
  constexpr std::array kPlanned{"webgpu", "cutedsl"};
  if (name_ == "auto") name_ = use_device ? best_present(passed_over_) : "cuda";
  if (name_ == "c" || name_ == "llvm") name_ = "cpu";
  if (name_.starts_with(kArchitectureFlag)) name_ = "cuda:" + name_.substr(kArchitectureFlag.size());
  stands_in_ = is_cuda() && name_.ends_with("+standin");
  if (stands_in_) name_.resize(name_.rfind('+'));
  forces_wmma_ = is_cuda() && name_.ends_with("+wmma");
  if (forces_wmma_) name_.resize(name_.rfind('+'));
  if (is_vulkan()) name_ = Target::named(name_).name;

  const char* const choices =
      "the targets are auto, cpu, vulkan, metal, metal4, cuda, and cuda:sm_XX such as cuda:sm_80 or cuda:sm_90a";
  if (std::ranges::any_of(kPlanned, [&](const char* kind) { return name_.starts_with(kind); })) {
    throw UnsupportedError({}, "the target `{}` is not supported", name_).hint(choices);
  }
  if (name_ != "cpu" && !is_metal() && !is_vulkan() && name_ != "cuda" && !name_.starts_with("cuda:") &&
      !name_.starts_with("hip"))
    throw Error({}, "unknown target `{}`", name_).hint(choices);
}

const Gpu* Destination::gpu(std::optional<int> index) const {
  if (!use_device_ || !(is_cuda() || is_vulkan())) return nullptr;
  return &find_gpu(is_cuda() ? Device::Kind::Cuda : Device::Kind::Vulkan, index);
}

Target Destination::target(const Gpu* gpu) const {
  if (is_vulkan() && use_device_) return vulkan_target(name_, vulkan::description().limits);
  const std::string suffix = forces_wmma_ ? "+wmma" : "";
  if (const std::string age = gpu != nullptr ? age_of(*gpu) : ""; !age.empty()) throw UnsupportedError({}, "{}", age);
  const std::string own = gpu != nullptr ? gpu->architecture : "sm_90a";
  Target target = Target::named((name_ == "cuda" ? "cuda:" + own : name_) + suffix);
  if (stands_in_) target = stand_in(target, Target::named("cuda:" + own + suffix));
  if (gpu == nullptr) return target;
  if (!can_compile_for(target, *gpu)) {
    throw UnsupportedError({}, "{} is an {} device, and cannot run code for {}", to_string(gpu->device), own,
                           target.architecture)
        .hint(text("target=\"cuda\" takes the device's own architecture, and \"{}+standin\" runs that schedule here",
                   target.name));
  }
  target.shared_bytes = std::min<int64_t>(target.shared_bytes, gpu->shared_bytes);
  target.processors = gpu->processors;
  return target;
}

}  // namespace tegula
