#include "runtime/executable.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <set>
#include <utility>

#include "runtime/cuda/gpu.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/timer.h"
#include "runtime/host.h"
#include "runtime/metal/gpu.h"
#include "runtime/simulator/simulator.h"
#include "runtime/vulkan/gpu.h"
#include "support/error.h"
#include "support/report_text.h"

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
  Build(Code code, std::vector<int> waived, const cuda::Gpu* gpu, const std::vector<size_t>& outputs)
      : waived(std::move(waived)),
        capability(capability_of(gpu)),
        engine(code.engine),
        artifact(std::move(code.artifact)),
        report(std::move(code.report)),
        module(load_module(engine, artifact, std::move(code.binary), outputs)) {}

  std::vector<int> waived;
  int capability;  ///< Of the CUDA GPUs that run it; else 0.
  Engine engine;
  Artifact artifact;
  Report report;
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
  latest_ = usual_ = builds_ = new Build(std::move(usual), {}, gpu, outputs);
  outputs_ = std::move(outputs);
}

Executable::~Executable() {
  for (Build* build = builds_; build != nullptr;) delete std::exchange(build, build->next);
}

const Artifact& Executable::artifact() const { return usual_->artifact; }

const Report& Executable::report() const { return latest_.load()->report; }

std::vector<std::vector<int>> Executable::waivers() const {
  std::vector<std::vector<int>> all;
  for (const Build* build = builds_; build != nullptr; build = build->next) {
    if (!build->waived.empty() && build->capability == usual_->capability) all.push_back(build->waived);
  }
  return all;
}

Device Executable::device() const {
  return usual_->engine == Engine::Cuda ? Device{Device::Kind::Cuda, cuda::Gpu::current().index} : Device{};
}

Executable::Build& Executable::build_for(std::vector<int> waived, const cuda::Gpu* gpu, bool is_empty) {
  // Past this many variants, a call takes any that serves it, and a new one serves all the calls so far.
  constexpr int kMostVariants = 8;
  std::unique_ptr<Build> fresh;
  while (true) {
    Build* head = builds_;
    Build* serving = nullptr;
    int count = 0;
    for (Build* build = head; build != nullptr; build = build->next) {
      if (build->capability != capability_of(gpu)) continue;
      if (build->waived == waived) return *build;
      ++count;
      if (std::ranges::includes(build->waived, waived) && (!serving || build->waived.size() < serving->waived.size()))
        serving = build;
    }
    if (!fresh && count >= kMostVariants) {
      if (serving != nullptr) return *serving;
      std::set<int> all(waived.begin(), waived.end());
      for (const Build* build = head; build != nullptr; build = build->next) {
        if (build->capability == capability_of(gpu)) all.insert(build->waived.begin(), build->waived.end());
      }
      waived.assign(all.begin(), all.end());
    }
    if (!fresh) fresh = std::make_unique<Build>(code_for(waived, gpu), waived, gpu, outputs_);
    fresh->next = head;
    if (!builds_.compare_exchange_strong(head, fresh.get())) continue;
    Build& added = *fresh.release();
    if (!on_slow_call || is_empty || waived.empty()) return added;
    if (const std::string loss = describe_loss(usual_->report, added.report); !loss.empty())
      on_slow_call(text("{}() runs a slower variant for this call: {}", artifact().name, loss));
    return added;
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
  Build* build = &build_for({}, gpu);
  if (std::vector<int> broken = broken_by(binding, build->artifact.assumptions); !broken.empty()) {
    const auto is_empty = [](const Argument& one) { return one.kind == Argument::Kind::Tensor && one.is_empty(); };
    build = &build_for(std::move(broken), gpu, std::ranges::any_of(arguments, is_empty));
  }
  if (latest_.load(std::memory_order_relaxed) != build) latest_ = build;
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
