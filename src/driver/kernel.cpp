#include "driver/kernel.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/host.h"
#include "runtime/simulator/simulator.h"

namespace tegula {
namespace {

/// Stands in for a module, and times repeated runs of it.
class Stopwatch final : public Module {
 public:
  Stopwatch(Module& timed, int repeats, std::function<void()> wait)
      : timed_(timed), repeats_(repeats), wait_(std::move(wait)) {}

  void run(const Call& call) override {
    timed_.run(call);
    wait_();
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < repeats_; ++repeat) timed_.run(call);
    wait_();
    elapsed_ = std::chrono::steady_clock::now() - start;
  }

  double seconds_each() const { return elapsed_.count() / repeats_; }

 private:
  Module& timed_;
  int repeats_;
  std::function<void()> wait_;
  std::chrono::duration<double> elapsed_{};
};

}  // namespace

struct Kernel::Build {
  Variant variant;
  int capability;  ///< Of the GPUs that run it; 0 for the host.
  Lowered lowered;
  std::unique_ptr<Module> module;
  Build* next = nullptr;
};

/// A checked call, with the device and the code chosen for it.
struct Kernel::Prepared {
  std::span<const Argument> arguments;
  Binding binding;
  cuda::Gpu* gpu;
  Build& build;

  void run(Module& module, void* stream) {
    if (gpu == nullptr) return run_on_host(module, build.lowered.artifact, std::move(binding));
    cuda::run_on_gpu(module, build.lowered.artifact, std::move(binding), arguments, *gpu, stream);
  }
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

Kernel::Prepared Kernel::prepare(std::span<const Argument> arguments) {
  Binding binding = bind_arguments(lowered().artifact, arguments);
  cuda::Gpu* gpu = nullptr;
  if (on_gpu_) {
    gpu = binding.device.kind == Device::Kind::Cuda ? &cuda::Gpu::get(binding.device.index) : &cuda::Gpu::current();
  } else {
    check_on_host(arguments, binding.device);
  }
  Build* build = &build_for(Variant::Aligned, gpu);
  if (!meets(binding, build->lowered.artifact.assumptions)) build = &build_for(Variant::General, gpu);
  return {arguments, std::move(binding), gpu, *build};
}

void Kernel::run(std::span<const Argument> arguments, void* stream) {
  Prepared call = prepare(arguments);
  call.run(*call.build.module, stream);
}

double Kernel::time(std::span<const Argument> arguments, void* stream, int repeats) {
  Prepared call = prepare(arguments);
  Stopwatch stopwatch(*call.build.module, repeats, [&] {
    if (call.gpu != nullptr) call.gpu->check(call.gpu->api.synchronise(stream), lowered().artifact.name, "the kernel");
  });
  call.run(stopwatch, stream);
  return stopwatch.seconds_each();
}

}  // namespace tegula
