// Writes a remainder as one where the user took it by hand, so that its range is known and its guards can go.
//
//   column = i - i / 32 * 32   =>   column = i % 32
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

Expr as_remainder(const Expr& node) {
  if (node->op != Op::Subtract || !is_integer(node->type) || node->operands[1]->op != Op::Multiply) return node;
  const Expr& whole = node->operands[0];
  const Exprs& factors = node->operands[1]->operands;
  for (const size_t side : {0, 1}) {
    const Expr& quotient = factors[side];
    const Expr& divisor = factors[1 - side];
    if (quotient->op == Op::FloorDivide && same(quotient->operands, Exprs{whole, divisor})) return whole % divisor;
  }
  return node;
}

}  // namespace

Launch find_remainders(Launch launch, const Context& /*context*/) {
  launch.body = rewrite_exprs(launch.body, as_remainder);
  return launch;
}

}  // namespace tegula
