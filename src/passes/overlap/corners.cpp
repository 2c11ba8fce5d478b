// A test that is linear in a loop's axes holds everywhere if it holds at the worst corner.
#include "passes/overlap/corners.h"

namespace tegula {

Expr throughout(const Expr& condition, bool value, const Parallel& loop, const Facts& facts) {
  const Exprs& sides = condition->operands;
  if (condition->op == Op::Not) return throughout(sides[0], !value, loop, facts);
  if (condition->op == (value ? Op::And : Op::Or)) {
    const Expr left = throughout(sides[0], value, loop, facts);
    const Expr right = throughout(sides[1], value, loop, facts);
    return left && right ? both(left, right) : Expr();
  }
  if ((condition->op != Op::Less && condition->op != Op::LessEqual) || sides[0]->type != DType::Int32) return {};
  const Expr gap = sides[0] - sides[1];
  Substitution corner;
  for (size_t axis = 0; axis < loop.axes.size(); ++axis) {
    const Var& index = loop.axes[axis];
    const auto slope = facts.simplify(substitute(gap, {{index, index + 1}}) - gap).constant();
    if (!slope) return {};
    corner.emplace_back(index, (*slope > 0) == value ? loop.extents[axis] - 1 : Expr(0));
  }
  return value ? substitute(condition, corner) : negation(substitute(condition, corner));
}

}  // namespace tegula
