#include "runtime/export/loaded_kernel.h"

#include "runtime/cuda/gpu.h"
#include "runtime/export/needs.h"

namespace tegula {

LoadedKernel::LoadedKernel(Bundle bundle, std::string path) : path_(std::move(path)), bundle_(std::move(bundle)) {
  const cuda::Gpu* gpu = bundle_.editions.front().engine == Engine::Cuda ? &cuda::Gpu::current() : nullptr;
  report_ = &edition_for(gpu).report;
  start(LoadedKernel::code_for(/*fallback=*/0, gpu), gpu, bundle_.outputs);
}

const Bundle::Edition& LoadedKernel::edition_for(const cuda::Gpu* gpu) const {
  std::vector<std::string> obstacles;
  for (const Bundle::Edition& edition : bundle_.editions) {
    if (obstacles.emplace_back(obstacle_to(edition, gpu)).empty()) return edition;
  }
  const bool for_processor = bundle_.editions.front().engine == Engine::Tasks;
  throw UnsupportedError({}, "{} cannot run here: {}", path_, join(obstacles, "; or "))
      .hint(for_processor ? "export it on this kind of machine, or with a compile flag such as -march=x86-64-v3"
                          : "export it again for this kind of device");
}

Executable::Code LoadedKernel::code_for(int fallback, const cuda::Gpu* gpu) const {
  const Bundle::Edition& edition = edition_for(gpu);
  if (fallback > 0 && !edition.refusal.empty()) throw UnsupportedError({}, "{}", edition.refusal);
  const Bundle::Code& code = fallback > 0 ? edition.general : edition.aligned;
  return {edition.engine, code.artifact, code.binary};
}

}  // namespace tegula
