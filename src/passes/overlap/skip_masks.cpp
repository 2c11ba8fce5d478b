// Skips a mask in the iterations of a pipelined loop where it hides nothing. One test of the tile's worst corner, which
// all threads agree on, replaces a test for each element.
//
//   s[i, j] = s[i, j] if t * 64 + j <= top + i else -inf      =>      if t * 64 + 63 > top: ...
#include <algorithm>
#include <cmath>

#include "analysis/liveness.h"
#include "ir/visit.h"
#include "passes/overlap/corners.h"
#include "passes/overlap/overlap.h"

namespace tegula {
namespace {

/// Whether the second operand of a Select looks like the usual one: the other is the constant that hides an element.
bool usually_true(const Expr& choice) {
  const auto hides = [](const Expr& side) { return side->op != Op::Real ? 0 : std::isinf(side->real) ? 2 : 1; };
  return hides(choice->operands[1]) <= hides(choice->operands[2]);
}

Stmt skip_mask(const Stmt& stmt, const Site& site, const Launch& launch) {
  const Parallel& loop = *stmt.as<Parallel>();
  const For* outer = site.loops.empty() ? nullptr : site.loops.back().as<For>();
  if (!outer || outer->stages == 0 || loop.asynchronous) return stmt;
  Expr hides_nothing = boolean(true);
  const Stmt unmasked = rewrite_exprs(loop.body, [&](const Expr& node) {
    if (node->op != Op::Select) return node;
    const Expr& condition = node->operands[0];
    const bool is_mask = !condition->reads_memory && uses(condition, outer->variable) &&
                         !uses(condition, launch.thread) && !uses_definitions_of(condition, loop.body);
    const Expr test = is_mask ? throughout(condition, usually_true(node), loop, site.facts) : Expr();
    if (!test) return node;
    hides_nothing = both(hides_nothing, test);
    return node->operands[usually_true(node) ? 1 : 2];
  });
  const Stmt rest = rewrite_each<Store>(unmasked, [](const Store& store, const Stmt& inner) {
    return same(store.value, load(store.to)) ? Stmt() : inner;
  });
  return when(site.facts.simplify(hides_nothing), rest ? duplicate(stmt.with(&Parallel::body, rest)) : Stmt(), stmt);
}

}  // namespace

Launch skip_masks(Launch launch, const Context& context) {
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto chooses = [&] {
      bool found = false;
      walk_exprs(stmt, [&](const Expr& node) { found = found || node->op == Op::Select; });
      return found;
    };
    return stmt.is<Parallel>() && chooses() ? skip_mask(stmt, site, launch) : stmt;
  });
  return launch;
}

}  // namespace tegula
