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

std::string with_prelude(std::string_view kernels) {
  // In Metal the type is built in, and its name cannot be declared again.
  constexpr std::string_view kHalf = "tg::half";
  std::string renamed;
  for (size_t at = kernels.find(kHalf); at != std::string_view::npos; at = kernels.find(kHalf)) {
    renamed.append(kernels.substr(0, at)).append("half");
    kernels.remove_prefix(at + kHalf.size());
  }
  renamed.append(kernels);
  return needed_sections(kFiles, renamed) + renamed;
}

}  // namespace tegula::metal
