#pragma once

#include <algorithm>
#include <unordered_set>

#include "ir/visit.h"

namespace tegula {

/// The variables that a statement defines, itself or further in. One walk serves any number of questions.
class Definitions {
 public:
  explicit Definitions(const Stmt& stmt) {
    walk(stmt, [&](const Stmt& inner) {
      visit_fields(inner, {.definition = [&](const Var& variable) { variables_.insert(variable.get()); }});
    });
  }

  bool are_used_by(const Expr& expr) const {
    return variables_.contains(expr.get()) ||
           std::ranges::any_of(expr->operands, [&](const Expr& operand) { return are_used_by(operand); });
  }

 private:
  std::unordered_set<const ExprNode*> variables_;
};

}  // namespace tegula
