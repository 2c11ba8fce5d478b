// Does signed arithmetic that may overflow in the unsigned type, where it wraps. A device's C++ compiler takes signed
// overflow never to happen, and would decide a test like this one in advance:
//
//   v * v < 0   =>   int32(uint32(v) * uint32(v)) < 0
//
// The sums and products that make up an address stay signed, since the compiler may then fold their constants into the
// instruction. Runs last: no pass can see through the casts.
#include "ir/visit.h"
#include "passes/lower/lower.h"
#include "passes/lower/lowering.h"

namespace tegula {
namespace {

/// The type in which `node` wraps, if its own may not do. C++ multiplies UInt16 as int, which is signed.
std::optional<DType> wrapping_type(const Expr& node, const Facts& facts) {
  if (!can_overflow(node->op)) return std::nullopt;
  if (node->type == DType::UInt16 && node->op == Op::Multiply) return DType::UInt32;
  if ((node->type != DType::Int32 && node->type != DType::Int64) || facts.fits(node)) return std::nullopt;
  return node->type == DType::Int32 ? DType::UInt32 : DType::UInt64;
}

Expr wrapped(const Expr& expr, const Facts& facts, bool in_address) {
  if (expr->operands.empty()) return expr;
  // A remainder or a mask turns data that has wrapped, such as a hash, into an index.
  const bool is_address =
      expr->op == Op::Load || (in_address && (can_overflow(expr->op) || expr->op == Op::Cast || !facts.is_data(expr)));
  Exprs operands;
  for (const Expr& operand : expr->operands) operands.push_back(wrapped(operand, facts, is_address));
  // What the facts say of a step holds only if none before it has wrapped.
  const Expr step = with_operands(expr, operands);
  const auto type = is_address ? std::nullopt : wrapping_type(step, facts);
  if (!type) return step;
  for (Expr& operand : operands) {
    const bool is_undone = operand->op == Op::Cast && operand->operands[0]->type == *type && is_signed(expr->type);
    operand = is_undone ? operand->operands[0] : cast(*type, operand);
  }
  return cast(expr->type, with_operands(step, std::move(operands)));
}

Stmt wrap_statement(const Stmt& stmt, const Facts& facts) {
  if (const auto* store = stmt.as<Store>()) {
    Element to = store->to;
    for (Expr& index : to.indices) index = wrapped(index, facts, true);
    return {Store{to, wrapped(store->value, facts, false)}, stmt.where()};
  }
  const bool is_address = stmt.is<For>() || has_only_addresses(stmt);
  return map_fields(stmt, {.expr = [&](const Expr& expr) { return wrapped(expr, facts, is_address); }});
}

}  // namespace

Launch wrap_integers(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), wrap_statement);
  return launch;
}

}  // namespace tegula
