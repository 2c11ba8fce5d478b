#include "driver/kernel.h"

#include <algorithm>
#include <utility>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/host.h"
#include "runtime/simulator/simulator.h"

namespace tegula {

struct Kernel::Build {
  Variant variant;
  int capability;  ///< Of the GPUs that run it; 0 for the host.
  Lowered lowered;
  std::unique_ptr<Module> module;
  Build* next = nullptr;
};

Kernel::Kernel(Program program, CompileSettings settings)
    : program_(std::move(program)),
      settings_(std::move(settings)),
      destination_(settings_.target, !settings_.simulate),
      on_gpu_(destination_.is_cuda() && !settings_.simulate),
      usual_(&build_for(Variant::Aligned, on_gpu_ ? &cuda::Gpu::current() : nullptr)) {}

Kernel::~Kernel() {
  for (Build* build = builds_; build != nullptr;) delete std::exchange(build, build->next);
}

const Lowered& Kernel::lowered() const { return usual_->lowered; }

Device Kernel::device() const { return on_gpu_ ? Device{Device::Kind::Cuda, cuda::Gpu::current().index} : Device{}; }

std::unique_ptr<Kernel::Build> Kernel::compile(Variant variant, const cuda::Gpu* gpu) const {
  Lowered lowered = lower(program_, destination_.target(gpu), variant);
  Artifact& artifact = lowered.artifact;
  if (settings_.source && variant == Variant::Aligned) artifact.source = *settings_.source;

  std::unique_ptr<Module> module;
  if (gpu != nullptr) {
    module = cuda::load_cubin(artifact, cuda::compile_cubin(artifact, architecture_of(*gpu), settings_.flags,
                                                            lowered.report, gpu->cuda_version));
  } else if (lowered.target.blocks_are_tasks) {
    module = load_tasks(artifact, settings_.flags);
  } else {
    module = load_simulated(artifact, /*check_faults=*/settings_.simulate);
  }
  return std::make_unique<Build>(
      Build{variant, gpu != nullptr ? gpu->capability : 0, std::move(lowered), std::move(module)});
}

Kernel::Build& Kernel::build_for(Variant variant, const cuda::Gpu* gpu) {
  const int capability = gpu != nullptr ? gpu->capability : 0;
  std::unique_ptr<Build> fresh;
  while (true) {
    Build* head = builds_;
    for (Build* build = head; build != nullptr; build = build->next) {
      if (build->variant == variant && build->capability == capability) return *build;
    }
    if (!fresh) fresh = compile(variant, gpu);
    fresh->next = head;
    if (builds_.compare_exchange_strong(head, fresh.get())) return *fresh.release();
  }
}

void Kernel::check_on_host(std::span<const Argument> arguments, const Device& device) const {
  if (device.kind == Device::Kind::Host) return;
  const Artifact& artifact = lowered().artifact;
  const auto tensor = std::ranges::find(arguments, Argument::Kind::Tensor, &Argument::kind);
  throw Error({}, "{}(): parameter `{}` must be on the device cpu, where this kernel {}, but is on {}", artifact.name,
              artifact.parameters[tensor - arguments.begin()].name, destination_.is_cuda() ? "is simulated" : "runs",
              to_string(device))
      .hint("move the tensors to the host, or compile with target=\"cuda\" and without simulate");
}

void Kernel::run(std::span<const Argument> arguments, void* stream) {
  Binding binding = bind_arguments(lowered().artifact, arguments);
  cuda::Gpu* gpu = nullptr;
  if (on_gpu_) {
    gpu = binding.device.kind == Device::Kind::Cuda ? &cuda::Gpu::get(binding.device.index) : &cuda::Gpu::current();
  } else {
    check_on_host(arguments, binding.device);
  }

  Build* build = &build_for(Variant::Aligned, gpu);
  if (!meets(binding, build->lowered.artifact.assumptions)) build = &build_for(Variant::General, gpu);
  const Artifact& artifact = build->lowered.artifact;
  if (gpu != nullptr) {
    cuda::run_on_gpu(*build->module, artifact, std::move(binding), arguments, *gpu, stream);
  } else {
    run_on_host(*build->module, artifact, std::move(binding));
  }
}

}  // namespace tegula
