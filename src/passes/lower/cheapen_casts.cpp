// Converts small integers to float16 by arithmetic, since a GPU's conversion unit is much slower than its adders, and
// unpacking quantised weights is little else. From 1024 to 2047, float16 values are one apart, and their low bits count
// them.
#include "ir/visit.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

constexpr int64_t kStart = 1024;
constexpr int64_t kBitsOfStart = 0x6400;

Expr cheapen(const Expr& node, const Facts& facts) {
  if (node->op != Op::Cast || node->type != DType::Float16 || node->operands[0]->type != DType::Int32) return node;
  const Interval range = facts.bounds(node->operands[0]);
  if (range.least < -kStart || range.least > kStart || range.most >= range.least + kStart) return node;
  if (!facts.cannot_wrap(node->operands[0])) return node;
  // Counted from the least value, the bits join the constant's by an OR, which merges with the mask that made them.
  const Expr bits = facts.simplify(node->operands[0] - range.least) + kBitsOfStart;
  return reinterpret(DType::Float16, cast(DType::UInt16, bits)) -
         real(static_cast<double>(kStart - range.least), DType::Float16);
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
