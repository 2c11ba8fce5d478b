#pragma once

#include "runtime/export/bundle.h"

namespace tegula {

/// Throws an Error unless the bundle has all that the runtimes take for granted in an artifact from the compiler.
void validate(const Bundle& bundle);

}  // namespace tegula
