#include "driver/kernel.h"

#include <utility>

#include "driver/backend.h"
#include "driver/headers.h"
#include "driver/outputs.h"
#include "driver/vulkan_probe.h"

namespace tegula {

Kernel::Kernel(Program program, CompileSettings settings, const std::vector<int64_t>& out_idx)
    : program_(std::move(program)),
      settings_(std::move(settings)),
      destination_(settings_.target, !settings_.simulate) {
  std::vector<size_t> outputs = find_outputs(program_, out_idx);
  inline_headers(program_, settings_.flags);
  program_ = start_accumulators(std::move(program_), outputs);
  gpu_ = destination_.gpu();
  usual_ = compile({}, gpu_);
  start({engine_for(lowered().target, settings_.simulate), lowered().artifact, std::move(usual_.binary),
         lowered().report},
        gpu_, std::move(outputs));
}

Compiled Kernel::compile(const Variant& variant, const Gpu* gpu) const {
  std::string obstacle = destination_.passed_over();
  Target target = usable_target(destination_.target(gpu), settings_.simulate, obstacle);
  const Engine engine = engine_for(target_for(program_, target), settings_.simulate);
  if (engine == Engine::Vulkan) target = with_probed_units(std::move(target), program_);
  Compiled compiled = compile(variant, target, backend_for(engine, gpu, settings_.flags));
  if (!obstacle.empty()) compiled.lowered.report.schedule.push_back({{}, "target", target.name, obstacle});
  return compiled;
}

Compiled Kernel::compile(const Variant& variant, const Target& target, const Backend& backend) const {
  if (!settings_.edit) return compile_cached(program_, target, variant, backend, settings_.flags);
  Compiled compiled{.lowered = lower(program_, target, variant, {}, backend.line_directives)};
  Artifact& artifact = compiled.lowered.artifact;
  artifact.source = settings_.edit(artifact.source, target.name, variant.is_usual());
  if (backend.compile) compiled.binary = backend.compile(artifact, compiled.lowered.report);
  return compiled;
}

Executable::Code Kernel::code_for(const std::vector<int>& waived, const Gpu* gpu) const {
  Compiled compiled = compile({.waived = waived}, gpu);
  return {engine_for(compiled.lowered.target, settings_.simulate), std::move(compiled.lowered.artifact),
          std::move(compiled.binary), std::move(compiled.lowered.report)};
}

}  // namespace tegula
