#pragma once

#include "ir/stmt.h"

namespace tegula {

/// A loop's body with each `continue` of that loop replaced by clearing a flag, which guards the statements after it.
Stmt without_continue(const Stmt& body, const SourceLocation& where);

}  // namespace tegula
