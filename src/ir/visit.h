// Walking and rewriting statements.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "ir/program.h"

namespace tegula {

using BufferSet = std::set<Buffer, BufferOrder>;
using BufferMap = std::map<Buffer, Buffer, BufferOrder>;

/// What to do with each kind of field of one statement. An unset function keeps the field.
struct FieldMap {
  std::function<Stmt(const Stmt&)> stmt;        ///< Not called on null.
  std::function<Expr(const Expr&)> expr;        ///< Each whole expression, indices and starts included; not null.
  std::function<Buffer(const Buffer&)> buffer;  ///< Not those inside expressions.
  std::function<Var(const Var&)> definition;
  std::function<Element(const Element&)> element;  ///< After its buffer and indices; not those inside expressions.
  std::function<Region(const Region&)> region;     ///< Likewise.
};

/// Rebuilds one statement from its mapped fields, without recursing.
Stmt map_fields(const Stmt& stmt, const FieldMap& map);

/// What to tell of each kind of field of one statement, under the same rules.
struct FieldVisit {
  std::function<void(const Stmt&)> stmt;
  std::function<void(const Expr&)> expr;
  std::function<void(const Buffer&)> buffer;
  std::function<void(const Var&)> definition;
};

void visit_fields(const Stmt& stmt, const FieldVisit& visit);

/// Calls `visit` on `stmt` and every statement in it, parents first.
void walk(const Stmt& stmt, const std::function<void(const Stmt&)>& visit);
/// Calls `visit` on every node of every expression in `stmt`.
void walk_exprs(const Stmt& stmt, const std::function<void(const Expr&)>& visit);
bool any_of(const Stmt& stmt, const std::function<bool(const Stmt&)>& test);
template <class... Nodes>
bool contains(const Stmt& stmt) {
  return any_of(stmt, [](const Stmt& inner) { return inner.is<Nodes...>(); });
}
bool uses(const Stmt& stmt, const Expr& variable);
/// The roots of all buffers that `stmt` names.
BufferSet buffers_in(const Stmt& stmt);

/// Rebuilds `stmt` from the leaves up. `change` returns its argument to keep it, and null to drop it.
Stmt rewrite(const Stmt& stmt, const std::function<Stmt(const Stmt&)>& change);
/// `rewrite` on the statements of one type: `change(node, stmt)`.
template <class Node, class Change>
Stmt rewrite_each(const Stmt& stmt, const Change& change) {
  return rewrite(stmt, [&](const Stmt& inner) -> Stmt {
    const Node* node = inner.as<Node>();
    return node ? change(*node, inner) : inner;
  });
}
/// Applies `rewrite(expr, change)` to every expression in `stmt`.
Stmt rewrite_exprs(const Stmt& stmt, const std::function<Expr(const Expr&)>& change);
/// Changes every element that `stmt` names, loads included.
Stmt rewrite_elements(const Stmt& stmt, const std::function<Element(const Element&)>& change);
Stmt substitute(const Stmt& stmt, const Substitution& substitution);
/// Replaces buffers by others of the same shape. A view of a replaced buffer becomes a view of its replacement.
Stmt replace_buffers(const Stmt& stmt, const BufferMap& replacements);
/// The same in every launch, parameter and workspace.
Program replace_buffers(Program program, const BufferMap& replacements);
/// A copy of `stmt` whose variables and Local buffers are new, so that it can stand beside the original.
Stmt duplicate(const Stmt& stmt);

}  // namespace tegula
