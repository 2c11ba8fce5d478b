// The versions are from the PTX ISA's release notes. Where an older spelling does as well, the text itself chooses.
#include "runtime/cuda/compiler_need.h"

#include <cstdlib>

#include "support/text.h"

namespace tegula::cuda {

static std::array<int, 2> first_version_with(int capability) {
  switch (capability) {
    case 100:
    case 101:
    case 120: return {12, 8};
    case 103:
    case 121: return {12, 9};
    default: return {capability == 88 || capability > 90 ? 13 : 12, 0};
  }
}

CompilerNeed compiler_need(std::string_view source, const std::string& architecture) {
  const int capability = std::atoi(architecture.c_str() + architecture.find('_') + 1);
  const auto has = [&](std::string_view part) { return source.find(part) != std::string_view::npos; };
  // Hopper multiplies them as float16, and later GPUs need a newer compiler anyway.
  if (capability == 89 && (has(".row.col.f32.e4m3.") || has(".row.col.f32.e5m2."))) {
    return {{12, 4}, text("float8 mma.sync on {}", architecture)};
  }
  return {first_version_with(capability), architecture};
}

}  // namespace tegula::cuda
