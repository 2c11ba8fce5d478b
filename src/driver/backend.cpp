#include "driver/backend.h"

#include "driver/destination.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/host.h"
#include "runtime/host_compiler.h"
#include "runtime/metal/probe.h"
#include "runtime/simulator/simulator.h"
#include "runtime/vulkan/gpu.h"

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

}  // namespace tegula
