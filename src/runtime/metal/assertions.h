#pragma once

#include <memory>

#include "runtime/module.h"

namespace tegula::metal {

/// MSL cannot stop a kernel. So an artifact with messages has a last workspace of one UInt32, which must start as 0,
/// and where a failed assertion stores one more than its message's index. This does the rest for a module of such code.
std::unique_ptr<Module> with_assertions(const Artifact& artifact, std::unique_ptr<Module> module);

}  // namespace tegula::metal
