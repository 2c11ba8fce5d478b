#include "runtime/export/loaded_kernel.h"

#include <algorithm>

#include "runtime/export/needs.h"
#include "runtime/gpus.h"

namespace tegula {

LoadedKernel::LoadedKernel(Bundle bundle, std::string path) : path_(std::move(path)), bundle_(std::move(bundle)) {
  const Engine engine = bundle_.editions.front().engine;
  const Gpu* gpu = nullptr;
  if (engine == Engine::Cuda) gpu = &find_gpu(Device::Kind::Cuda);
  if (engine == Engine::Hip) gpu = &find_gpu(Device::Kind::Hip);
  if (engine == Engine::Vulkan) gpu = &find_gpu(Device::Kind::Vulkan);
  start(LoadedKernel::code_for({}, gpu), gpu, bundle_.outputs);
}

const Bundle::Edition& LoadedKernel::edition_for(const Gpu* gpu) const {
  std::vector<std::string> obstacles;
  for (const Bundle::Edition& edition : bundle_.editions) {
    if (obstacles.emplace_back(obstacle_to(edition, gpu)).empty()) return edition;
  }
  const bool for_processor = bundle_.editions.front().engine == Engine::Tasks;
  throw UnsupportedError({}, "{} cannot run here: {}", path_, join(obstacles, "; or "))
      .hint(for_processor ? "export it on this kind of machine, or with a compile flag such as -march=x86-64-v3"
                          : "export it again for this kind of device");
}

Executable::Code LoadedKernel::code_for(const std::vector<int>& waived, const Gpu* gpu) const {
  const Bundle::Edition& edition = edition_for(gpu);
  if (waived.empty()) return {edition.engine, edition.aligned.artifact, edition.aligned.binary, edition.report};
  const Bundle::Specialised* best = nullptr;
  for (const Bundle::Specialised& variant : edition.variants) {
    if (std::ranges::includes(variant.waived, waived) && (!best || variant.waived.size() < best->waived.size()))
      best = &variant;
  }
  if (best) return {edition.engine, best->code.artifact, best->code.binary, best->report};
  if (!edition.refusal.empty()) throw UnsupportedError({}, "{}", edition.refusal);
  // The field `general_report` is optional.
  const Report& report = edition.general_report.launches.empty() ? edition.report : edition.general_report;
  return {edition.engine, edition.general.artifact, edition.general.binary, report};
}

}  // namespace tegula
