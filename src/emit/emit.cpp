#include "emit/emit.h"

#include "emit/cpu.h"
#include "emit/cuda.h"
#include "emit/hip.h"
#include "emit/metal.h"
#include "emit/plan.h"
#include "emit/spirv.h"

namespace tegula {

Artifact emit(const Program& program, const Target& target, bool line_directives) {
  Artifact artifact = plan_artifact(program, target);
  switch (target.dialect) {
    case Target::Dialect::Cpp: emit_cpu(program, target, artifact); break;
    case Target::Dialect::Cuda: emit_cuda(program, target, artifact, line_directives); break;
    case Target::Dialect::Hip: emit_hip(program, target, artifact, line_directives); break;
    case Target::Dialect::Metal: emit_metal(program, target, artifact); break;
    case Target::Dialect::Spirv: emit_spirv(program, target, artifact); break;
  }
  return artifact;
}

}  // namespace tegula
