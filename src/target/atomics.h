#pragma once

#include "target/target.h"

namespace tegula {

/// The widest element, in bits, that every device of the target can update atomically.
inline int widest_atomic(const Target& target) {
  return target.dialect == Target::Dialect::Metal || target.dialect == Target::Dialect::Spirv ? 32 : 64;
}

}  // namespace tegula
