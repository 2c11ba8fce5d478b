#include "runtime/executable.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/timer.h"
#include "runtime/host.h"
#include "runtime/metal/gpu.h"
#include "runtime/simulator/simulator.h"
#include "runtime/vulkan/gpu.h"
#include "support/error.h"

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

std::unique_ptr<Module> load_module(Engine engine, const Artifact& artifact, std::string binary,
                                    const std::vector<size_t>& outputs) {
  switch (engine) {
    case Engine::Tasks: return load_tasks(artifact, binary);
    case Engine::Cuda: return cuda::load_cubin(artifact, std::move(binary));
    case Engine::Vulkan: return vulkan::load_pipelines(artifact, binary);
    case Engine::Metal: return metal::load(artifact);
    default: return load_simulated(artifact, engine == Engine::Simulator, binary, outputs);
  }
}

int capability_of(const cuda::Gpu* gpu) { return gpu != nullptr ? gpu->capability : 0; }

}  // namespace

struct Executable::Build {
  Build(Code code, int fallback, const cuda::Gpu* gpu, const std::vector<size_t>& outputs)
      : fallback(fallback),
        capability(capability_of(gpu)),
        engine(code.engine),
        artifact(std::move(code.artifact)),
        module(load_module(engine, artifact, std::move(code.binary), outputs)) {}

  int fallback;
  int capability;  ///< Of the CUDA GPUs that run it; else 0.
  Engine engine;
  Artifact artifact;
  std::unique_ptr<Module> module;
  Build* next = nullptr;
};

/// A checked call, with the device and the code chosen for it.
struct Executable::Prepared {
  std::span<const Argument> arguments;
  Binding binding;
  cuda::Gpu* gpu;
  Build& build;

  bool on_vulkan() const { return build.engine == Engine::Vulkan; }

  void run(Module& module, void* stream, const Allocator& allocator = {}) {
    if (on_vulkan()) return vulkan::run_on_gpu(module, build.artifact, std::move(binding), arguments);
    if (gpu == nullptr) return run_on_host(module, build.artifact, std::move(binding));
    cuda::run_on_gpu(module, build.artifact, std::move(binding), arguments, *gpu, stream, allocator);
  }
};

void Executable::start(Code usual, const cuda::Gpu* gpu, std::vector<size_t> outputs) {
  usual_ = builds_ = new Build(std::move(usual), /*fallback=*/0, gpu, outputs);
  outputs_ = std::move(outputs);
}

Executable::~Executable() {
  for (Build* build = builds_; build != nullptr;) delete std::exchange(build, build->next);
}

const Artifact& Executable::artifact() const { return usual_->artifact; }

Device Executable::device() const {
  return usual_->engine == Engine::Cuda ? Device{Device::Kind::Cuda, cuda::Gpu::current().index} : Device{};
}

Executable::Build& Executable::build_for(int fallback, const cuda::Gpu* gpu) {
  std::unique_ptr<Build> fresh;
  while (true) {
    Build* head = builds_;
    for (Build* build = head; build != nullptr; build = build->next) {
      if (build->fallback == fallback && build->capability == capability_of(gpu)) return *build;
    }
    if (!fresh) fresh = std::make_unique<Build>(code_for(fallback, gpu), fallback, gpu, outputs_);
    fresh->next = head;
    if (builds_.compare_exchange_strong(head, fresh.get())) return *fresh.release();
  }
}

void Executable::check_on_host(std::span<const Argument> arguments, const Device& device) const {
  if (device.kind == Device::Kind::Host) return;
  const auto tensor = std::ranges::find(arguments, Argument::Kind::Tensor, &Argument::kind);
  throw Error({}, "{}(): parameter `{}` must be on the device cpu, where this kernel {}, but is on {}", artifact().name,
              artifact().parameters[tensor - arguments.begin()].name,
              usual_->engine == Engine::Cuda || usual_->engine == Engine::Vulkan ? "stages its tensors"
              : usual_->engine == Engine::Simulator                              ? "is simulated"
                                                                                 : "runs",
              to_string(device))
      .hint(text("move the tensors to the host, or compile with target=\"{}\" and without simulate",
                 device.kind == Device::Kind::Vulkan ? "vulkan" : "cuda"));
}

Executable::Prepared Executable::prepare(std::span<const Argument> arguments) {
  Binding binding = bind_arguments(artifact(), arguments);
  cuda::Gpu* gpu = nullptr;
  if (usual_->engine == Engine::Cuda && binding.device.kind != Device::Kind::Vulkan) {
    gpu = binding.device.kind == Device::Kind::Cuda ? &cuda::Gpu::get(binding.device.index) : &cuda::Gpu::current();
  } else if (usual_->engine != Engine::Vulkan || binding.device.kind != Device::Kind::Vulkan) {
    check_on_host(arguments, binding.device);
  }
  Build* build = &build_for(/*fallback=*/0, gpu);
  while (build->fallback < kLastFallback && !meets(binding, build->artifact.assumptions)) {
    build = &build_for(build->fallback + 1, gpu);
  }
  return {arguments, std::move(binding), gpu, *build};
}

void Executable::run(std::span<const Argument> arguments, void* stream, const Allocator& allocator) {
  Prepared call = prepare(arguments);
  call.run(*call.build.module, stream, allocator);
}

std::pair<const Artifact&, Binding> Executable::plan(std::span<const Argument> arguments) {
  Prepared call = prepare(arguments);
  return {call.build.artifact, std::move(call.binding)};
}

double Executable::time(std::span<const Argument> arguments, void* stream, int repeats) {
  Prepared call = prepare(arguments);
  const auto run_and_wait = [&](const Call& placed, int count) {
    for (int repeat = 0; repeat < count; ++repeat) call.build.module->run(placed);
    if (call.on_vulkan()) vulkan::finish(placed.stream);
    if (call.gpu != nullptr) call.gpu->check(call.gpu->api.synchronise(stream), artifact().name, "the kernel");
  };
  double seconds = 0;
  Interceptor stopwatch([&](const Call& placed) {
    run_and_wait(placed, 1);
    seconds = seconds_taken([&] { run_and_wait(placed, repeats); });
  });
  call.run(stopwatch, stream);
  return seconds / repeats;
}

std::vector<double> Executable::time_each(std::span<const Argument> arguments, void* stream, int count) {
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

}  // namespace tegula
