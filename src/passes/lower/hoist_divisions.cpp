// Makes each division of dynamic sizes once, at the start of the launch. One in a guard inside a loop costs some thirty
// instructions, and the device's compiler leaves it there, since it does not know that a division here never traps.
#include <map>
#include <set>

#include "passes/lower/lower.h"

namespace tegula {

Launch hoist_divisions(Launch launch, const Context& /*context*/) {
  std::set<const ExprNode*> varying{launch.thread.get(), launch.warp.get(), launch.lane.get(), launch.launched.get()};
  for (const Var& index : launch.blocks) varying.insert(index.get());
  walk(launch.body, [&](const Stmt& stmt) {
    visit_fields(stmt, {.definition = [&](const Var& variable) { varying.insert(variable.get()); }});
  });

  std::map<Expr, Var, ExprOrder> names;
  Stmts bindings;
  const auto named = [&](const Expr& node) -> Expr {
    if (node->op < Op::FloorDivide || node->op > Op::TruncModulo || node->reads_memory || node->operands[1].constant())
      return node;
    bool varies = false;
    walk(node, [&](const Expr& part) { varies = varies || varying.contains(part.get()); });
    if (varies) return node;
    const auto [entry, is_new] = names.try_emplace(node, "quotient", node->type);
    if (is_new) bindings.emplace_back(Let{entry->second, node}, launch.where);
    return entry->second;
  };
  const std::function<Stmt(const Stmt&)> in_loops = [&](const Stmt& stmt) {
    return stmt.is<For, While>() ? rewrite_exprs(stmt, named) : map_fields(stmt, {.stmt = in_loops});
  };
  const Stmt body = launch.body ? in_loops(launch.body) : Stmt();
  launch.body = block({block(bindings), body});
  return launch;
}

}  // namespace tegula
