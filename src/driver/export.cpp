// Compiles all the code that an exported file holds.
#include <algorithm>
#include <climits>
#include <utility>

#include "driver/backend.h"
#include "driver/kernel.h"
#include "ir/visit.h"
#include "runtime/cuda/gpu.h"
#include "runtime/export/bundle.h"
#include "runtime/export/needs.h"
#include "runtime/host.h"

namespace tegula {
namespace {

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

}  // namespace tegula
