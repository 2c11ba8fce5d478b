#include "driver/destination.h"

#include <algorithm>
#include <array>

#include "runtime/cuda/gpu.h"
#include "runtime/gpus.h"
#include "runtime/hip/gpu.h"
#include "runtime/metal/gpu.h"
#include "runtime/vulkan/gpu.h"
#include "support/error.h"

namespace tegula {
namespace {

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
  const int capability = capability_of(wanted);
  return wanted.back() <= '9' ? capability <= gpu.generation : capability / 10 == 12 && gpu.generation / 10 == 12;
}

/// AMD's GPUs of one generation have the same instructions, so one target's text compiles for them all.
std::string hip_name_for(const Gpu& gpu) {
  const int family = gpu.generation >> 4;
  return family == 0x110 || family == 0x115 ? "hip:gfx1100"
         : family == 0x120                  ? "hip:gfx1201"
                                            : "hip:" + gpu.architecture;
}

/// Empty if there is a target for AMD's GPU.
std::string hip_obstacle(const Gpu& gpu) try {
  Target::named(hip_name_for(gpu));
  return "";
} catch (const UnsupportedError&) {
  return text("{} is a {} device ({}), for which Tegula has no HIP target", to_string(gpu.device), gpu.architecture,
              gpu.name());
}

Target hip_target(const std::string& name, const Gpu* gpu) {
  if (gpu == nullptr) return Target::named(name == "hip" ? "hip:gfx942" : name);
  if (const std::string obstacle = hip_obstacle(*gpu); !obstacle.empty())
    throw UnsupportedError({}, "{}", obstacle).hint("use target=\"vulkan\"");
  const Target own = Target::named(hip_name_for(*gpu));
  if (name == "hip" || name == own.name || name == "hip:" + gpu->architecture) return own;
  throw UnsupportedError({}, "{} is a {} device, and cannot run code for {}", to_string(gpu->device), gpu->architecture,
                         Target::named(name).architecture)
      .hint("target=\"hip\" takes the device's own architecture");
}

Target fitted_to(const Gpu* gpu, Target target) {
  if (gpu == nullptr) return target;
  target.shared_bytes = std::min<int64_t>(target.shared_bytes, gpu->shared_bytes);
  target.processors = gpu->processors;
  return target;
}

const char* best_present(std::string& passed_over) {
  const bool has_cuda = cuda::gpu_count() > 0;
  const std::string obstacle = has_cuda ? age_of(find_gpu(Device::Kind::Cuda)) : cuda::driver_trouble();
  if (has_cuda && obstacle.empty()) return "cuda";
  if (!obstacle.empty()) passed_over = "not cuda, as " + obstacle;
  const bool has_hip = hip::gpu_count() > 0;
  const std::string trouble = has_hip ? hip_obstacle(find_gpu(Device::Kind::Hip)) : hip::driver_trouble();
  if (has_hip && trouble.empty()) return "hip";
  if (!trouble.empty()) passed_over += text("{}not hip, as {}", passed_over.empty() ? "" : "; ", trouble);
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
  if (is_cuda() && (name_.ends_with("+wmma") || name_.ends_with("+tcgen05"))) units_ = name_.substr(name_.rfind('+'));
  name_.resize(name_.size() - units_.size());
  if (is_vulkan()) name_ = Target::named(name_).name;

  const char* const choices =
      "the targets are auto, cpu, vulkan, metal, metal4, cuda, hip, and one architecture such as cuda:sm_90a or "
      "hip:gfx942";
  if (std::ranges::any_of(kPlanned, [&](const char* kind) { return name_.starts_with(kind); })) {
    throw UnsupportedError({}, "the target `{}` is not supported", name_).hint(choices);
  }
  if (name_ != "cpu" && !is_metal() && !is_vulkan() && name_ != "cuda" && !name_.starts_with("cuda:") && !is_hip())
    throw Error({}, "unknown target `{}`", name_).hint(choices);
}

const Gpu* Destination::gpu(std::optional<int> index) const {
  if (!use_device_ || !(is_cuda() || is_hip() || is_vulkan())) return nullptr;
  return &find_gpu(is_cuda() ? Device::Kind::Cuda : is_hip() ? Device::Kind::Hip : Device::Kind::Vulkan, index);
}

Target Destination::target(const Gpu* gpu) const {
  if (is_vulkan() && use_device_) return vulkan_target(name_, vulkan::description().limits);
  if (is_hip()) return fitted_to(gpu, hip_target(name_, gpu));
  if (const std::string age = gpu != nullptr ? age_of(*gpu) : ""; !age.empty()) throw UnsupportedError({}, "{}", age);
  const std::string own = gpu != nullptr ? gpu->architecture : "sm_90a";
  Target target = Target::named((name_ == "cuda" ? "cuda:" + own : name_) + units_);
  if (stands_in_) target = stand_in(target, Target::named("cuda:" + own + units_));
  if (gpu != nullptr && !can_compile_for(target, *gpu)) {
    throw UnsupportedError({}, "{} is an {} device, and cannot run code for {}", to_string(gpu->device), own,
                           target.architecture)
        .hint(text("target=\"cuda\" takes the device's own architecture, and \"{}+standin\" runs that schedule here",
                   target.name));
  }
  return fitted_to(gpu, std::move(target));
}

}  // namespace tegula
