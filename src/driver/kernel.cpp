#include "driver/kernel.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "driver/metal_probe.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/timer.h"
#include "runtime/host.h"
#include "runtime/host_compiler.h"
#include "runtime/identity.h"
#include "runtime/metal/gpu.h"
#include "runtime/simulator/simulator.h"
#include "runtime/thread_pool.h"
#include "runtime/vulkan/gpu.h"

namespace tegula {
namespace {

/// Stands in for a module, to do something else with a call whose arguments are all in place.
class Interceptor final : public Module {
 public:
  explicit Interceptor(std::function<void(const Call&)> action) : action_(std::move(action)) {}
  void run(const Call& call) override { action_(call); }

 private:
  std::function<void(const Call&)> action_;
};

double seconds_taken(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// `wanted`, or what stands in for it on this device, with the reason in `obstacle`.
Target usable_target(const Target& wanted, bool simulate, std::string& obstacle) {
  const std::string reason = wanted.name == "metal4" ? metal4_obstacle(simulate) : "";
  if (reason.empty()) return wanted;
  obstacle = "not metal4, as " + reason;
  return Target::named("metal");
}

Backend backend_for(const Target& target, const cuda::Gpu* gpu, const CompileSettings& settings) {
  if (gpu != nullptr) {
    return {architecture_of(*gpu) + cuda::nvrtc_identity(gpu->cuda_version),
            [&settings, gpu](const Artifact& artifact, Report& report) {
              return cuda::compile_cubin(artifact, architecture_of(*gpu), settings.flags, report, gpu->cuda_version);
            },
            cuda::load_cubin};
  }
  if (target.dialect == Target::Dialect::Metal && !settings.simulate) {
    return {.load = [](const Artifact& artifact, const std::string&) { return metal::load(artifact); }};
  }
  if (target.dialect == Target::Dialect::Spirv) {
    if (settings.simulate) {
      throw UnsupportedError({}, "the target `{}` cannot be simulated", target.name)
          .hint("leave out simulate; Mesa's lavapipe driver runs Vulkan on the host");
    }
    return {vulkan::description().identity,
            [](const Artifact& artifact, Report&) { return vulkan::compile_pipelines(artifact); },
            vulkan::load_pipelines};
  }
  if (target.blocks_are_tasks) {
    return {host_compiler_identity(),
            [&settings](const Artifact& artifact, Report&) { return compile_tasks(artifact, settings.flags); },
            load_tasks};
  }
  const bool checks = settings.simulate;
  return {
      text("simulator {} {}", checks, host_compiler_identity()),
      [=](const Artifact& artifact, Report&) { return compile_simulated(artifact, checks); },
      [=](const Artifact& artifact, std::string_view library) { return load_simulated(artifact, checks, library); }};
}

}  // namespace

struct Kernel::Build {
  Variant variant;
  int capability;  ///< Of the GPUs that run it; 0 for the host.
  Lowered lowered;
  std::unique_ptr<Module> module;
  CacheOutcome cache;
  Build* next = nullptr;
};

/// A checked call, with the device and the code chosen for it.
struct Kernel::Prepared {
  std::span<const Argument> arguments;
  Binding binding;
  cuda::Gpu* gpu;
  Build& build;

  bool on_vulkan() const { return build.lowered.target.dialect == Target::Dialect::Spirv; }

  void run(Module& module, void* stream, const Allocator& allocator = {}) {
    if (on_vulkan()) return vulkan::run_on_gpu(module, build.lowered.artifact, std::move(binding), arguments);
    if (gpu == nullptr) return run_on_host(module, build.lowered.artifact, std::move(binding));
    cuda::run_on_gpu(module, build.lowered.artifact, std::move(binding), arguments, *gpu, stream, allocator);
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

const CacheOutcome& Kernel::cache() const { return usual_->cache; }

Device Kernel::device() const { return on_gpu_ ? Device{Device::Kind::Cuda, cuda::Gpu::current().index} : Device{}; }

std::unique_ptr<Kernel::Build> Kernel::compile(Variant variant, const cuda::Gpu* gpu) const {
  std::string obstacle;
  const Target target = usable_target(destination_.target(gpu), settings_.simulate, obstacle);
  const Backend backend = backend_for(target_for(program_, target), gpu, settings_);
  Compiled compiled;
  if (settings_.source && variant == Variant::Aligned) {
    compiled.lowered = lower(program_, target, variant);
    compiled.lowered.artifact.source = *settings_.source;
    if (backend.compile) compiled.binary = backend.compile(compiled.lowered.artifact, compiled.lowered.report);
  } else {
    compiled = compile_cached(program_, target, variant, backend, settings_.flags);
  }
  if (!obstacle.empty()) compiled.lowered.report.schedule.push_back({{}, "target", target.name, obstacle});
  std::unique_ptr<Module> module = backend.load(compiled.lowered.artifact, std::move(compiled.binary));
  return std::make_unique<Build>(Build{variant, gpu != nullptr ? gpu->capability : 0, std::move(compiled.lowered),
                                       std::move(module), std::move(compiled.cache)});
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
              artifact.parameters[tensor - arguments.begin()].name,
              on_gpu_ || destination_.is_vulkan() ? "stages its tensors"
              : settings_.simulate                ? "is simulated"
                                                  : "runs",
              to_string(device))
      .hint(text("move the tensors to the host, or compile with target=\"{}\" and without simulate",
                 device.kind == Device::Kind::Vulkan ? "vulkan" : "cuda"));
}

Kernel::Prepared Kernel::prepare(std::span<const Argument> arguments) {
  Binding binding = bind_arguments(lowered().artifact, arguments);
  cuda::Gpu* gpu = nullptr;
  if (on_gpu_ && binding.device.kind != Device::Kind::Vulkan) {
    gpu = binding.device.kind == Device::Kind::Cuda ? &cuda::Gpu::get(binding.device.index) : &cuda::Gpu::current();
  } else if (!destination_.is_vulkan() || binding.device.kind != Device::Kind::Vulkan) {
    check_on_host(arguments, binding.device);
  }
  Build* build = &build_for(Variant::Aligned, gpu);
  if (!meets(binding, build->lowered.artifact.assumptions)) build = &build_for(Variant::General, gpu);
  return {arguments, std::move(binding), gpu, *build};
}

void Kernel::run(std::span<const Argument> arguments, void* stream, const Allocator& allocator) {
  Prepared call = prepare(arguments);
  call.run(*call.build.module, stream, allocator);
}

std::pair<const Artifact&, Binding> Kernel::plan(std::span<const Argument> arguments) {
  Prepared call = prepare(arguments);
  return {call.build.lowered.artifact, std::move(call.binding)};
}

double Kernel::time(std::span<const Argument> arguments, void* stream, int repeats) {
  Prepared call = prepare(arguments);
  const auto run_and_wait = [&](const Call& placed, int count) {
    for (int repeat = 0; repeat < count; ++repeat) call.build.module->run(placed);
    if (call.on_vulkan()) vulkan::finish(placed.stream);
    if (call.gpu != nullptr) call.gpu->check(call.gpu->api.synchronise(stream), lowered().artifact.name, "the kernel");
  };
  double seconds = 0;
  Interceptor stopwatch([&](const Call& placed) {
    run_and_wait(placed, 1);
    seconds = seconds_taken([&] { run_and_wait(placed, repeats); });
  });
  call.run(stopwatch, stream);
  return seconds / repeats;
}

std::vector<double> Kernel::time_each(std::span<const Argument> arguments, void* stream, int count) {
  Prepared call = prepare(arguments);
  std::vector<double> seconds;
  Interceptor stopwatch([&](const Call& placed) {
    const std::function<void()> run = [&] {
      call.build.module->run(placed);
      if (call.on_vulkan()) vulkan::finish(placed.stream);
    };
    if (call.on_vulkan()) vulkan::finish(placed.stream);
    if (call.gpu != nullptr) {
      seconds = cuda::time_runs(*call.gpu, stream, count, run);
    } else {
      std::generate_n(std::back_inserter(seconds), count, [&] { return seconds_taken(run); });
    }
  });
  call.run(stopwatch, stream);
  return seconds;
}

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

std::string device_name(const CompileSettings& settings, std::optional<int> index) {
  return describe_device(settings, index).name;
}

}  // namespace tegula
