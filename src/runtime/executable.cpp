#include "runtime/executable.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "runtime/gpus.h"
#include "runtime/host.h"
#include "runtime/metal/gpu.h"
#include "runtime/simulator/simulator.h"
#include "runtime/stopwatch.h"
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

std::unique_ptr<Module> load_module(Engine engine, const Gpu* gpu, const Artifact& artifact, std::string binary,
                                    const std::vector<size_t>& outputs) {
  if (gpu != nullptr) return gpu->load(artifact, std::move(binary));
  switch (engine) {
    case Engine::Tasks: return load_tasks(artifact, binary);
    case Engine::Metal: return metal::load(artifact);
    default: return load_simulated(artifact, engine == Engine::Simulator, binary, outputs);
  }
}

int generation_of(const Gpu* gpu) { return gpu != nullptr ? gpu->generation : 0; }

}  // namespace

struct Executable::Build {
  Build(Code code, std::vector<int> waived, const Gpu* gpu, const std::vector<size_t>& outputs)
      : waived(std::move(waived)),
        generation(generation_of(gpu)),
        engine(code.engine),
        artifact(std::move(code.artifact)),
        report(std::move(code.report)),
        module(load_module(engine, gpu, artifact, std::move(code.binary), outputs)) {}

  std::vector<int> waived;
  int generation;  ///< Of the GPUs that run it; else 0.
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
  const Gpu* gpu;
  Build& build;

  void run(Module& module, void* stream, const Allocator& allocator = {}) {
    if (gpu == nullptr) return run_on_host(module, build.artifact, std::move(binding));
    gpu->run(module, build.artifact, std::move(binding), arguments, stream, allocator);
  }
};

void Executable::start(Code usual, const Gpu* gpu, std::vector<size_t> outputs) {
  latest_ = usual_ = builds_ = new Build(std::move(usual), {}, gpu, outputs);
  if (gpu != nullptr) kind_ = gpu->device.kind;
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
    if (!build->waived.empty() && build->generation == usual_->generation) all.push_back(build->waived);
  }
  return all;
}

Device Executable::device() const { return Device{kind_}.has_streams() ? find_gpu(kind_).device : Device{}; }

Executable::Build& Executable::build_for(std::vector<int> waived, const Gpu* gpu, bool is_empty) {
  // Past this many variants, a call takes any that serves it, and a new one serves all the calls so far.
  constexpr int kMostVariants = 8;
  std::unique_ptr<Build> fresh;
  while (true) {
    Build* head = builds_;
    Build* serving = nullptr;
    int count = 0;
    for (Build* build = head; build != nullptr; build = build->next) {
      if (build->generation != generation_of(gpu)) continue;
      if (build->waived == waived) return *build;
      ++count;
      if (std::ranges::includes(build->waived, waived) && (!serving || build->waived.size() < serving->waived.size()))
        serving = build;
    }
    if (!fresh && serving != nullptr && (is_empty || count >= kMostVariants)) return *serving;
    if (!fresh && count >= kMostVariants) {
      std::set<int> all(waived.begin(), waived.end());
      for (const Build* build = head; build != nullptr; build = build->next) {
        if (build->generation == generation_of(gpu)) all.insert(build->waived.begin(), build->waived.end());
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
  const std::string place = to_string(device);
  const std::string where = Device{kind_}.has_streams()
                                ? text("or {}, where this kernel runs", to_string(this->device()))
                            : kind_ != Device::Kind::Host         ? "where this kernel stages its tensors"
                            : usual_->engine == Engine::Simulator ? "where this kernel is simulated"
                                                                  : "where this kernel runs";
  throw Error({}, "{}(): parameter `{}` must be on the device cpu, {}, but is on {}", artifact().name,
              artifact().parameters[tensor - arguments.begin()].name, where, place)
      .hint(text("move the tensors to the host, or compile with target=\"{}\" and without simulate",
                 place.substr(0, place.find(':'))));
}

Executable::Prepared Executable::prepare(std::span<const Argument> arguments) {
  Binding binding = bind_arguments(artifact(), arguments);
  if (binding.device.kind != kind_) check_on_host(arguments, binding.device);
  const Gpu* gpu = nullptr;
  if (kind_ != Device::Kind::Host) gpu = binding.device.kind == kind_ ? &find_gpu(binding.device) : &find_gpu(kind_);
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
    if (call.gpu != nullptr) call.gpu->wait(placed.stream, artifact().name);
  };
  double seconds = 0;
  Interceptor stopwatch([&](const Call& placed) {
    run_and_wait(placed, 1);
    seconds = time_on_host(1, [&] { run_and_wait(placed, repeats); }).front();
  });
  call.run(stopwatch, stream);
  return seconds / repeats;
}

std::vector<double> Executable::time_each(std::span<const Argument> arguments, void* stream, int count) {
  Prepared call = prepare(arguments);
  std::vector<double> seconds;
  Interceptor stopwatch([&](const Call& placed) {
    const auto run = [&] { call.build.module->run(placed); };
    seconds = call.gpu != nullptr ? call.gpu->time(placed.stream, count, run) : time_on_host(count, run);
  });
  call.run(stopwatch, stream);
  return seconds;
}

}  // namespace tegula
