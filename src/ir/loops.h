// Tile operations spelled out as loops: the one statement of what each of them means.
#pragma once

#include <functional>

#include "ir/traits.h"

namespace tegula {

/// A Parallel over `shape` (one iteration if that has no axes), whose body is made from its axes.
Stmt parallel(const Shape& shape, const std::function<Stmt(const Exprs&)>& body, const SourceLocation& where);
/// A For whose body is made from its variable; just the body if `extent` is 1.
Stmt repeat(const std::string& name, const Expr& extent, const std::function<Stmt(const Expr&)>& body, int unroll = 0);
/// A Store that casts `value` to the buffer's type.
Stmt assign(const Element& to, const Expr& value, const SourceLocation& where);
/// A Copy between whole buffers.
Stmt copy_whole(const Buffer& from, const Buffer& to, const SourceLocation& where);

inline bool is_pipelined(const Stmt& stmt) { return stmt.is<For>() && stmt.as<For>()->stages > 0; }

/// What a Copy or BulkCopy moves; empty for any other statement.
std::optional<Copy> copy_of(const Stmt& stmt);
/// Either copy or a Fill as a Parallel, with the copy's layout and hints.
Stmt as_parallel(const Stmt& stmt);
/// The extents of a loop that has only constant ones.
std::optional<Shape> constant_extents(const Parallel& loop);

}  // namespace tegula
