// Converts small integers to float16 by arithmetic, since a GPU's conversion unit is much slower than its adders, and
// unpacking quantised weights is little else. From 1024 to 2047, float16 values are one apart, and their low bits count
// them.
#include "ir/visit.h"
#include "passes/passes.h"

namespace tegula {
namespace {

constexpr int kMiddle = 1536;
constexpr int kBitsOfMiddle = 0x6600;
constexpr int kReach = 511;

Expr cheapen(const Expr& node, const Facts& facts) {
  if (node->op != Op::Cast || node->type != DType::Float16 || node->operands[0]->type != DType::Int32) return node;
  const Interval range = facts.bounds(node->operands[0]);
  if (range.least < -kReach || range.most > kReach) return node;
  const Expr shifted = reinterpret(DType::Float16, cast(DType::UInt16, node->operands[0] + kBitsOfMiddle));
  return shifted - real(kMiddle, DType::Float16);
}

}  // namespace

Launch cheapen_casts(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), [](const Stmt& stmt, const Facts& facts) {
    if (!stmt.is<Store, Let>()) return stmt;
    const auto in_expr = [&](const Expr& expr) {
      return rewrite(expr, [&](const Expr& node) { return cheapen(node, facts); });
    };
    return map_fields(stmt, {.expr = in_expr});
  });
  return launch;
}

}  // namespace tegula
