// How a loop works on a fragment whose elements other threads hold: on a copy in shared memory.
#pragma once

#include "passes/shared/fragment_uses.h"

namespace tegula {

struct Conversion {
  Buffer fragment;
  Layout layout;
  std::vector<Element> elements;  ///< Those that the loop names.
  bool loads = true;              ///< The loop needs the old contents.
  bool stores = false;
};

struct Converted {
  Stmt stmt;
  int64_t pieces = 1;
};

/// `loop` on a shared copy of the fragment, between the transfers to and from it. If the copy would be larger than
/// `most_bytes` and each iteration stays within one slice of the fragment, a few slices go at a time.
/// Otherwise the first statement of the result is the transfer to the copy, if the loop needs one.
Converted through_shared(const Stmt& loop, const Conversion& conversion, int64_t most_bytes,
                         const SourceLocation& where);

}  // namespace tegula
