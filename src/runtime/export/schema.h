#pragma once

#include "runtime/export/bundle.h"
#include "runtime/export/tree.h"

namespace tegula {

Tree tree_of(const Bundle& bundle);
/// Throws UnsupportedError for a field or a word that this release does not know, and Error for any other fault.
Bundle bundle_of(const Tree& tree);

}  // namespace tegula
