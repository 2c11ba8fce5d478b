#include "driver/backend.h"

#include "runtime/cuda/flags.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/hip/hiprtc.h"
#include "runtime/host.h"
#include "runtime/host_compiler.h"
#include "runtime/metal/probe.h"
#include "runtime/simulator/simulator.h"

namespace tegula {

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
  if (target.dialect == Target::Dialect::Hip) return Engine::Hip;
  return target.name == "cpu" ? Engine::Fibers : Engine::Cuda;
}

Backend gpu_backend(const Gpu* gpu, const std::string& architecture, const std::vector<std::string>& flags) {
  if (gpu == nullptr && architecture.starts_with("gfx")) {
    return {architecture + hip::hiprtc_identity(), [=](const Artifact& artifact, Report& report) {
              return hip::compile_code_object(artifact, architecture, flags, report);
            }};
  }
  return {architecture + (gpu != nullptr ? gpu->compiler() : cuda::nvrtc_identity(INT_MAX, architecture)),
          [=](const Artifact& artifact, Report& report) {
            return gpu != nullptr ? gpu->compile(artifact, architecture, flags, report)
                                  : cuda::compile_cubin(artifact, architecture, flags, report);
          },
          cuda::wants_line_information(flags)};
}

Backend backend_for(Engine engine, const Gpu* gpu, const std::vector<std::string>& flags) {
  const bool checks = engine == Engine::Simulator;
  switch (engine) {
    case Engine::Cuda:
    case Engine::Hip:
    case Engine::Vulkan: return gpu_backend(gpu, gpu->architecture, flags);
    case Engine::Metal: return {};
    case Engine::Tasks:
      return {host_compiler_identity(),
              [=](const Artifact& artifact, Report&) { return compile_tasks(artifact, flags); }};
    default:
      return {text("simulator {} {}", checks, host_compiler_identity()),
              [=](const Artifact& artifact, Report&) { return compile_simulated(artifact, checks); }};
  }
}

}  // namespace tegula
