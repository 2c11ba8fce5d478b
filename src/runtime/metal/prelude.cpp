#include "runtime/metal/prelude.h"

#include "support/sections.h"

namespace tegula::metal {
namespace {

constexpr std::string_view kFiles[] = {
#include "prelude/metal_types.h.inc"
    ,
#include "prelude/scalar.h.inc"
    ,
#include "prelude/metal.h.inc"
};

}  // namespace

std::string with_prelude(std::string kernels) {
  // In Metal the type is built in, and its name cannot be declared again.
  constexpr std::string_view kHalf = "tg::half";
  for (size_t at = kernels.find(kHalf); at != std::string::npos; at = kernels.find(kHalf, at)) {
    kernels.replace(at, kHalf.size(), "half");
  }
  return needed_sections(kFiles, kernels) + kernels;
}

}  // namespace tegula::metal
