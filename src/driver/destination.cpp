#include "driver/destination.h"

#include <algorithm>
#include <array>

#include "runtime/cuda/gpu.h"
#include "runtime/metal/gpu.h"
#include "runtime/vulkan/gpu.h"
#include "support/error.h"

namespace tegula {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kHopper = 90;

bool has_usable_gpu() { return cuda::Gpu::present() && cuda::Gpu::current().capability >= kOldestCapability; }

const char* best_present() {
  if (has_usable_gpu()) return "cuda";
  if (metal::present()) return "metal4";
  return vulkan::has_hardware() ? "vulkan" : "cpu";
}

}  // namespace

Destination::Destination(std::string name, bool use_device) : name_(std::move(name)), use_device_(use_device) {
  constexpr std::string_view kArchitectureFlag = "cuda -arch=";
  constexpr std::array kPlanned{"hip", "webgpu", "cutedsl"};
  if (name_ == "auto") name_ = use_device ? best_present() : "cuda";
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

Target Destination::target(const cuda::Gpu* gpu) const {
  if (is_vulkan() && use_device_) return vulkan_target(name_, vulkan::description().limits);
  const std::string suffix = forces_wmma_ ? "+wmma" : "";
  if (gpu == nullptr) return Target::named((name_ == "cuda" ? "cuda:sm_90a" : name_) + suffix);
  const std::string own = architecture_of(*gpu);
  if (gpu->capability < kOldestCapability) {
    throw UnsupportedError({}, "cuda:{} is an {} device, and the oldest that Tegula supports is sm_{}", gpu->index, own,
                           kOldestCapability);
  }
  Target target = Target::named((name_ == "cuda" ? "cuda:" + own : name_) + suffix);
  // Text for a plain architecture compiles for every later one; text for one that ends in a letter does not.
  const std::string& wanted = target.architecture;
  const bool is_plain = wanted.back() <= '9';
  if (wanted != own && !(is_plain && std::stoi(wanted.substr(wanted.find('_') + 1)) <= gpu->capability)) {
    throw UnsupportedError({}, "cuda:{} is an {} device, and cannot run code for {}", gpu->index, own, wanted)
        .hint("target=\"cuda\" takes the device's own architecture");
  }
  target.shared_bytes = std::min<int64_t>(target.shared_bytes, gpu->shared_bytes);
  target.processors = gpu->processors;
  return target;
}

std::string architecture_of(const cuda::Gpu& gpu) {
  return text("sm_{}{}", gpu.capability, gpu.capability == kHopper ? "a" : "");
}

}  // namespace tegula
