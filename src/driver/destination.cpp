#include "driver/destination.h"

#include <algorithm>
#include <array>

#include "runtime/cuda/gpu.h"
#include "runtime/metal/gpu.h"
#include "support/error.h"

namespace tegula {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kHopper = 90;

bool has_usable_gpu() { return cuda::Gpu::present() && cuda::Gpu::current().capability >= kOldestCapability; }

}  // namespace

Destination::Destination(std::string name, bool use_device) : name_(std::move(name)) {
  constexpr std::string_view kArchitectureFlag = "cuda -arch=";
  constexpr std::array kPlanned{"vulkan", "hip", "webgpu", "cutedsl"};
  if (name_ == "auto") name_ = !use_device || has_usable_gpu() ? "cuda" : metal::present() ? "metal4" : "cpu";
  if (name_ == "c" || name_ == "llvm") name_ = "cpu";
  if (name_.starts_with(kArchitectureFlag)) name_ = "cuda:" + name_.substr(kArchitectureFlag.size());

  const char* const choices =
      "the targets are auto, cpu, metal, metal4, cuda, and cuda:sm_XX such as cuda:sm_80 or cuda:sm_90a";
  if (std::ranges::any_of(kPlanned, [&](const char* kind) { return name_.starts_with(kind); })) {
    throw UnsupportedError({}, "the target `{}` is not supported", name_).hint(choices);
  }
  if (name_ != "cpu" && !is_metal() && name_ != "cuda" && !name_.starts_with("cuda:"))
    throw Error({}, "unknown target `{}`", name_).hint(choices);
}

Target Destination::target(const cuda::Gpu* gpu) const {
  if (gpu == nullptr) return Target::named(name_ == "cuda" ? "cuda:sm_90a" : name_);
  const std::string own = architecture_of(*gpu);
  if (gpu->capability < kOldestCapability) {
    throw UnsupportedError({}, "cuda:{} is an {} device, and the oldest that Tegula supports is sm_{}", gpu->index, own,
                           kOldestCapability);
  }
  Target target = Target::named(name_ == "cuda" ? "cuda:" + own : name_);
  // Text for a plain architecture compiles for every later one; text for one that ends in a letter does not.
  const std::string& wanted = target.architecture;
  const bool is_plain = wanted.back() <= '9';
  if (wanted != own && !(is_plain && std::stoi(wanted.substr(wanted.find('_') + 1)) <= gpu->capability)) {
    throw UnsupportedError({}, "cuda:{} is an {} device, and cannot run code for {}", gpu->index, own, wanted)
        .hint("target=\"cuda\" takes the device's own architecture");
  }
  target.shared_bytes = std::min<int64_t>(target.shared_bytes, gpu->shared_bytes);
  return target;
}

std::string architecture_of(const cuda::Gpu& gpu) {
  return text("sm_{}{}", gpu.capability, gpu.capability == kHopper ? "a" : "");
}

}  // namespace tegula
