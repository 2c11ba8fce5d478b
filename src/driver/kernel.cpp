#include "driver/kernel.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "driver/vulkan_probe.h"
#include "ir/print.h"
#include "ir/visit.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/export/bundle.h"
#include "runtime/export/needs.h"
#include "runtime/host.h"
#include "runtime/host_compiler.h"
#include "runtime/identity.h"
#include "runtime/metal/gpu.h"
#include "runtime/metal/probe.h"
#include "runtime/simulator/simulator.h"
#include "runtime/thread_pool.h"
#include "runtime/vulkan/gpu.h"

namespace tegula {
namespace {

/// `wanted`, or what stands in for it on this device, with the reason in `obstacle`.
Target usable_target(const Target& wanted, bool simulate, std::string& obstacle) {
  const std::string reason = wanted.name == "metal4" ? metal4_obstacle(simulate) : "";
  if (reason.empty()) return wanted;
  obstacle = "not metal4, as " + reason;
  return Target::named("metal");
}

Engine engine_for(const Target& target, bool simulate) {
  if (target.dialect == Target::Dialect::Spirv) {
    if (!simulate) return Engine::Vulkan;
    throw UnsupportedError({}, "the target `{}` cannot be simulated", target.name)
        .hint("leave out simulate; Mesa's lavapipe driver runs Vulkan on the host");
  }
  if (target.blocks_are_tasks) return Engine::Tasks;
  if (simulate) return Engine::Simulator;
  if (target.dialect == Target::Dialect::Metal) return Engine::Metal;
  return target.name == "cpu" ? Engine::Fibers : Engine::Cuda;
}

Backend cuda_backend(const std::string& architecture, int cuda_version, const std::vector<std::string>& flags) {
  return {architecture + cuda::nvrtc_identity(cuda_version), [=](const Artifact& artifact, Report& report) {
            return cuda::compile_cubin(artifact, architecture, flags, report, cuda_version);
          }};
}

Backend backend_for(Engine engine, const cuda::Gpu* gpu, const std::vector<std::string>& flags) {
  const bool checks = engine == Engine::Simulator;
  switch (engine) {
    case Engine::Cuda: return cuda_backend(architecture_of(*gpu), gpu->cuda_version, flags);
    case Engine::Metal: return {};
    case Engine::Vulkan:
      return {vulkan::description().identity,
              [](const Artifact& artifact, Report&) { return vulkan::compile_pipelines(artifact); }};
    case Engine::Tasks:
      return {host_compiler_identity(),
              [=](const Artifact& artifact, Report&) { return compile_tasks(artifact, flags); }};
    default:
      return {text("simulator {} {}", checks, host_compiler_identity()),
              [=](const Artifact& artifact, Report&) { return compile_simulated(artifact, checks); }};
  }
}

/// The parameters that `out_idx` names, in its order.
std::vector<size_t> find_outputs(const Program& program, const std::vector<int64_t>& out_idx) {
  const auto count = static_cast<int64_t>(program.parameters.size());
  std::vector<size_t> outputs;
  for (const int64_t given : out_idx) {
    if (given < -count || given >= count) {
      throw Error(program.where, "out_idx has {}, but `{}` has {} parameters", given, program.name, count);
    }
    const size_t index = floor_modulo(given, count);
    const Parameter& parameter = program.parameters[index];
    if (!parameter.tensor) {
      throw Error(program.where, "out_idx has {}, but parameter `{}` is a scalar", given, to_string(parameter.scalar));
    }
    if (std::ranges::count(outputs, index) != 0) {
      throw Error(program.where, "out_idx names parameter `{}` twice", parameter.tensor->name);
    }
    outputs.push_back(index);
  }
  return outputs;
}

/// The first and last variants, from `make`. Where the last is refused, the calls that need it will be.
Bundle::Edition make_edition(Engine engine, const std::function<Compiled(Variant)>& make) {
  Compiled aligned = make(Variant::Aligned);
  Bundle::Edition edition{.engine = engine,
                          .aligned = {std::move(aligned.lowered.artifact), std::move(aligned.binary)},
                          .report = std::move(aligned.lowered.report)};
  try {
    Compiled general = make(Variant::Huge);
    edition.general = {std::move(general.lowered.artifact), std::move(general.binary)};
  } catch (const UnsupportedError& refusal) {
    edition.refusal = refusal.what();
  }
  return edition;
}

/// A driver's pipelines and matrix layouts fit only that driver, so this keeps the SPIR-V alone, and probes nothing.
Bundle::Edition vulkan_edition(const Program& program, const Target& target) {
  std::vector<const MatrixUnit*> units;
  Bundle::Edition edition = make_edition(Engine::Vulkan, [&](Variant variant) {
    return Compiled{lower(program, target, variant, [&](std::string_view, const Program& after) {
      for (const Launch& launch : after.launches) {
        for (const Buffer& buffer : buffers_in(launch.body)) {
          const MatrixUnit* unit = buffer->tiles ? buffer->tiles->unit : nullptr;
          if (unit != nullptr && std::ranges::count(units, unit) == 0) units.push_back(unit);
        }
      }
    })};
  });
  edition.needs = vulkan_needs(units);
  return edition;
}

}  // namespace

Kernel::Kernel(Program program, CompileSettings settings, const std::vector<int64_t>& out_idx)
    : program_(std::move(program)),
      settings_(std::move(settings)),
      destination_(settings_.target, !settings_.simulate) {
  std::vector<size_t> outputs = find_outputs(program_, out_idx);
  if (destination_.is_cuda() && !settings_.simulate) gpu_ = &cuda::Gpu::current();
  usual_ = compile(Variant::Aligned, gpu_);
  start({engine_for(lowered().target, settings_.simulate), lowered().artifact, std::move(usual_.binary)}, gpu_,
        std::move(outputs));
}

Compiled Kernel::compile(Variant variant, const cuda::Gpu* gpu) const {
  std::string obstacle;
  Target target = usable_target(destination_.target(gpu), settings_.simulate, obstacle);
  const Engine engine = engine_for(target_for(program_, target), settings_.simulate);
  if (engine == Engine::Vulkan) target = with_probed_units(std::move(target), program_);
  const Backend backend = backend_for(engine, gpu, settings_.flags);
  Compiled compiled;
  if (settings_.source && variant == Variant::Aligned) {
    compiled.lowered = lower(program_, target, variant);
    compiled.lowered.artifact.source = *settings_.source;
    if (backend.compile) compiled.binary = backend.compile(compiled.lowered.artifact, compiled.lowered.report);
  } else {
    compiled = compile_cached(program_, target, variant, backend, settings_.flags);
  }
  if (!obstacle.empty()) compiled.lowered.report.schedule.push_back({{}, "target", target.name, obstacle});
  return compiled;
}

Executable::Code Kernel::code_for(int fallback, const cuda::Gpu* gpu) const {
  Compiled compiled = compile(static_cast<Variant>(fallback), gpu);
  return {engine_for(compiled.lowered.target, settings_.simulate), std::move(compiled.lowered.artifact),
          std::move(compiled.binary)};
}

Bundle Kernel::bundle() const {
  const Engine engine = engine_for(lowered().target, /*simulate=*/false);
  Bundle bundle{.outputs = outputs()};
  const auto add = [&](const Target& target, const Backend& backend, std::vector<std::string> needs) {
    bundle.editions.push_back(make_edition(
        engine, [&](Variant variant) { return compile_cached(program_, target, variant, backend, settings_.flags); }));
    bundle.editions.back().needs = std::move(needs);
  };
  const Target target = destination_.target(gpu_);
  if (engine == Engine::Vulkan) {
    bundle.editions.push_back(vulkan_edition(program_, target));
  } else if (engine == Engine::Metal) {
    if (target.name == "metal4") add(target, {}, {target.name});
    add(Target::named("metal"), {}, {});
  } else if (engine == Engine::Cuda) {
    const auto add_cubin = [&](const std::string& architecture) {
      add(target, cuda_backend(architecture, gpu_ != nullptr ? gpu_->cuda_version : INT_MAX, settings_.flags),
          {architecture});
    };
    if (gpu_ != nullptr && architecture_of(*gpu_) != target.architecture) add_cubin(architecture_of(*gpu_));
    add_cubin(target.architecture);
  } else {
    add(target, backend_for(engine, nullptr, settings_.flags),
        host_needs(engine == Engine::Tasks ? task_flags(settings_.flags) : std::vector<std::string>()));
  }
  return bundle;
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

}  // namespace tegula
