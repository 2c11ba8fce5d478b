#pragma once

#include "ir/stmt.h"

namespace tegula {

/// Bulk copies and asynchronous units reach shared memory by a path of their own, which a barrier alone does not order
/// with plain accesses. So a fence follows plain writes of what they read, and plain reads of a ring's slot.
Stmt with_proxy_fences(const Stmt& body);

}  // namespace tegula
