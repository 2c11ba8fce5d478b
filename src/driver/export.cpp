// Compiles all the code that an exported file holds.
#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "driver/backend.h"
#include "driver/encoding.h"
#include "driver/kernel.h"
#include "ir/visit.h"
#include "runtime/export/bundle.h"
#include "runtime/export/needs.h"
#include "runtime/host.h"

namespace tegula {
namespace {

using Waivers = std::vector<std::vector<int>>;

/// The assumptions that ordinary calls break: that no tensor is huge or passed twice, and that a dynamic size is a
/// round number.
Waivers likely_waivers(const Artifact::Assumptions& assumptions) {
  constexpr size_t kMost = 4;
  std::map<std::string, std::vector<int>> by_cause;
  int number = static_cast<int>(assumptions.aligned_parameters.size());
  for (const Artifact::Assumptions::Range& range : assumptions.ranges) {
    if (range.least == INT64_MIN) by_cause[""].push_back(number);
    if (range.multiple_of > 1) by_cause[encoded(range.value)].push_back(number);
    ++number;
  }
  Waivers likely;
  if (assumptions.distinct) likely.push_back({number});
  for (const auto& cause : by_cause) {
    // With every assumption gone, it would only repeat the general code.
    if (likely.size() < kMost + assumptions.distinct && std::ssize(cause.second) < number)
      likely.push_back(cause.second);
  }
  return likely;
}

/// From `make`: the usual code, that for the calls which were `seen` or are likely, and that for any call. Where the
/// last is refused, the calls that need it will be.
Bundle::Edition make_edition(Engine engine, Waivers seen, const std::function<Compiled(const Variant&)>& make) {
  Compiled aligned = make({});
  Bundle::Edition edition{.engine = engine,
                          .aligned = {std::move(aligned.lowered.artifact), std::move(aligned.binary)},
                          .report = std::move(aligned.lowered.report)};
  try {
    Compiled general = make({Variant::Trust::Nothing});
    edition.general = {std::move(general.lowered.artifact), std::move(general.binary)};
    edition.general_report = std::move(general.lowered.report);
  } catch (const UnsupportedError& refusal) {
    edition.refusal = refusal.what();
  }
  std::ranges::copy(likely_waivers(edition.aligned.artifact.assumptions), std::back_inserter(seen));
  for (const std::vector<int>& waived : std::set(seen.begin(), seen.end())) {
    try {
      Compiled code = make({.waived = waived});
      edition.variants.push_back(
          {waived, {std::move(code.lowered.artifact), std::move(code.binary)}, std::move(code.lowered.report)});
    } catch (const UnsupportedError&) {
      if (edition.refusal.empty()) throw;
    }
  }
  return edition;
}

/// A driver's pipelines and matrix layouts fit only that driver, so this keeps the SPIR-V alone, and probes nothing.
Bundle::Edition vulkan_edition(const Program& program, const Target& target, const Waivers& seen) {
  std::vector<const MatrixUnit*> units;
  Bundle::Edition edition = make_edition(Engine::Vulkan, seen, [&](const Variant& variant) {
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
    bundle.editions.push_back(
        make_edition(engine, waivers(), [&](const Variant& variant) { return compile(variant, target, backend); }));
    bundle.editions.back().needs = std::move(needs);
  };
  const Target target = destination_.target(gpu_);
  if (engine == Engine::Vulkan) {
    bundle.editions.push_back(vulkan_edition(program_, target, waivers()));
  } else if (engine == Engine::Metal) {
    if (target.name == "metal4") add(target, {}, {target.name});
    add(Target::named("metal"), {}, {});
  } else if (engine == Engine::Cuda || engine == Engine::Hip) {
    const auto add_binary = [&](const std::string& architecture) {
      add(target, gpu_backend(gpu_, architecture, settings_.flags), {architecture});
    };
    if (gpu_ != nullptr && gpu_->architecture != target.architecture) add_binary(gpu_->architecture);
    add_binary(target.architecture);
  } else {
    add(target, backend_for(engine, nullptr, settings_.flags),
        host_needs(engine == Engine::Tasks ? task_flags(settings_.flags) : std::vector<std::string>()));
  }
  return bundle;
}

}  // namespace tegula
