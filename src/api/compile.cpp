#include "api/trace.h"
#include "driver/kernel.h"
#include "support/environment.h"
#include "tegula/tegula.h"

namespace tegula::v1 {

Kernel compile(const language::Program& program, const CompileOptions& options, Location where) {
  return guarded(where, [&] {
    tegula::Program own = Access::node(program).program;
    own.options.fast_math = options.fast_math;
    const std::string target = options.target.empty() ? environment("TEGULA_TARGET", "auto") : options.target;
    auto kernel = std::make_unique<tegula::Kernel>(
        std::move(own), CompileSettings{target, options.simulate, options.compile_flags}, options.out_idx);
    const std::string warning = kernel->cache().warning;
    return Access::kernel(std::move(kernel), warning.empty() ? "" : "\nIt is not kept in the cache: " + warning);
  });
}

}  // namespace tegula::v1
