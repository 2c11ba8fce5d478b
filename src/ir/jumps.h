#pragma once

#include "ir/stmt.h"

namespace tegula {

/// Whether `stmt` holds a break or continue of a loop around it.
bool jumps_out(const Stmt& stmt);
/// A loop's body with each `continue` of that loop replaced by clearing a flag, which guards the statements after it.
Stmt without_continue(const Stmt& body, const SourceLocation& where);

}  // namespace tegula
