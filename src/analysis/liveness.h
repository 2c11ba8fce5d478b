// Whether the contents of a shared buffer or fragment still matter.
#pragma once

#include "ir/stmt.h"

namespace tegula {

/// The buffer that this Copy, Fill or Parallel sets every element of; else null.
Buffer overwritten_by(const Stmt& stmt);
/// The buffer that this Fill sets wholly to zero; else null.
Buffer cleared_by(const Stmt& stmt);
/// Whether `stmt` may read what `buffer` held before it.
bool reads_old_contents(const Stmt& stmt, const Buffer& buffer);
/// Whether anything in `body` may read what `buffer` holds just after `point`, a statement in it.
bool is_live_after(const Stmt& body, const Stmt& point, const Buffer& buffer);
/// Whether `expr` names a variable that `stmt`, or a statement in it, defines.
bool uses_definitions_of(const Expr& expr, const Stmt& stmt);
/// Whether `stmt` holds a break or continue of a loop around it.
bool jumps_out(const Stmt& stmt);

}  // namespace tegula
