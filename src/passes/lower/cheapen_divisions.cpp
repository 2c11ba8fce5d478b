// Spends fewer instructions on divisions by what is known only at run time.
//
// A block's number is divided as an unsigned one, with no branch, which counts where a block has little else to do. A
// division of data that several guards repeat is made once: the device's compiler does not merge those in separate
// branches. Runs last, since no pass can see through the casts and the names.
#include <map>
#include <set>

#include "analysis/dependence.h"
#include "analysis/liveness.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

bool is_dynamic_division(const Expr& node) {
  return node->op >= Op::FloorDivide && node->op <= Op::TruncModulo && !node->reads_memory &&
         !node->operands[1].constant();
}

Stmt divide_block_unsigned(const Launch& launch, const Facts& facts) {
  std::set<Expr, ExprOrder> natural{launch.blocks.front()};
  return rewrite_exprs(launch.body, [&](const Expr& node) {
    if (!is_dynamic_division(node) || node->type != DType::Int32 || !natural.contains(node->operands[0]) ||
        facts.bounds(node->operands[1]).least < 0 || !facts.cannot_wrap(node->operands[1])) {
      return node;
    }
    const Expr whole = cast(DType::UInt32, node->operands[0]);
    const Expr by = cast(DType::UInt32, node->operands[1]);
    const Expr quotient = binary(Op::TruncDivide, whole, maximum(by, 1));
    const Expr result = node->op == Op::FloorDivide || node->op == Op::TruncDivide ? quotient : whole - quotient * by;
    // By zero, both are zero. A product says so without a branch.
    return *natural.insert(cast(DType::Int32, result * minimum(by, 1))).first;
  });
}

class DivisionNamer {
 public:
  explicit DivisionNamer(const Stmt& body) {
    const Dependence on_data = Dependence::on_data(body);
    std::set<Expr, ExprOrder> seen;
    walk_exprs(body, [&](const Expr& node) {
      if (is_dynamic_division(node) && !seen.insert(node).second && on_data.of(node)) repeated_.insert(node);
    });
  }

  bool has_work() const { return !repeated_.empty(); }

  /// Names each one before the first statement that has it and defines none of its variables.
  Stmt visit(const Stmt& body, std::map<Expr, Var, ExprOrder> names) const {
    Stmts result;
    for (const Stmt& stmt : statements_of(body)) {
      const std::function<Expr(const Expr&)> named = [&](const Expr& node) -> Expr {
        if (const auto found = names.find(node); found != names.end()) return found->second;
        Exprs operands = node->operands;
        for (Expr& operand : operands) operand = named(operand);
        Expr value = operands.empty() ? node : with_operands(node, std::move(operands));
        if (!repeated_.contains(node)) return value;
        const Var name("quotient", node->type);
        result.emplace_back(Let{name, value}, stmt.where());
        return names.emplace(node, name).first->second;
      };
      if (!stmt.is<Team>()) {
        walk_exprs(stmt, [&](const Expr& node) {
          if (is_dynamic_division(node) && repeated_.contains(node) && !names.contains(node) &&
              !uses_definitions_of(node, stmt)) {
            named(node);
          }
        });
      }
      const Stmt own =
          map_fields(stmt, {.stmt = [&](const Stmt& inner) { return visit(inner, names); }, .expr = named});
      result.push_back(own);
    }
    return block(result);
  }

 private:
  std::set<Expr, ExprOrder> repeated_;
};

}  // namespace

Launch cheapen_divisions(Launch launch, const Context& context) {
  bool divides = false;
  walk_exprs(launch.body, [&](const Expr& node) { divides = divides || is_dynamic_division(node); });
  if (!divides) return launch;
  if (const DivisionNamer namer(launch.body); namer.has_work()) launch.body = namer.visit(launch.body, {});
  if (!launch.persistent) launch.body = divide_block_unsigned(launch, context.facts(launch));
  return launch;
}

}  // namespace tegula
