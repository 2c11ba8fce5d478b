// Flags in a workspace, by which one block of a launch tells others that something is ready. The launch must have all
// its blocks running at once.
#pragma once

#include "ir/stmt.h"

namespace tegula {

/// A tensor of the compiler's own, which a pass adds to `Launch::workspaces`. Its contents start undefined.
Buffer make_workspace(const std::string& name, DType type, const Shape& shape);

/// Flags need no clearing before a launch, provided that each launch lowers all that it raises.
Buffer make_flags(int64_t count);
Stmt raise_flag(const Element& flag, const SourceLocation& where);
Stmt await_flag(const Element& flag, const SourceLocation& where);
Stmt lower_flag(const Element& flag, const SourceLocation& where);

}  // namespace tegula
