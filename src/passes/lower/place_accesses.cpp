// Turns every element into an offset, and guards the accesses to global tensors that are not proved to be inside.
#include "analysis/address.h"
#include "ir/visit.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

Element placed(const Element& element) { return {element.buffer, {offset_of(element)}, true}; }

/// A guard repeats its index, so a chain of gathers would triple in size with each link. Larger ones are bound first.
constexpr int64_t kLargestRepeated = 200;

/// `bindings` takes what must come before the statement; it is null where nothing may be read early.
Expr place_loads(const Expr& expr, const Facts& facts, std::vector<Let>* bindings) {
  if (!expr->reads_memory) return expr;
  Exprs operands;
  for (const Expr& operand : expr->operands) {
    const Expr guard = guard_of_operand(expr->op, expr->operands[0], operands.size());
    operands.push_back(guard ? place_loads(operand, facts.assuming(guard), nullptr)
                             : place_loads(operand, facts, bindings));
    if (bindings && expr->op == Op::Load && operand->reads_memory && operands.back()->size > kLargestRepeated) {
      bindings->push_back({Var("index", operand->type), operands.back()});
      operands.back() = bindings->back().variable;
    }
  }
  Expr rebuilt = with_operands(expr, std::move(operands));
  if (expr->op != Op::Load) return rebuilt;
  const Element element = element_of(rebuilt);
  return select(in_bounds(element, facts), load(placed(element)), outside_value(element.buffer));
}

/// An atomic under a guard, whose result must still be visible after it.
Stmt guard_atomic(const Stmt& stmt, const Expr& inside) {
  const Var& previous = stmt.as<Atomic>()->previous;
  if (!previous || inside.is(1)) return when(inside, stmt);
  const SourceLocation& where = stmt.where();
  const Element cell{make_buffer(previous->name, previous->type, Scope::Local, {1}), {0}, true};
  const Var found(previous->name, previous->type);
  return block({{Allocate{cell.buffer}, where},
                {Store{cell, number(0, previous->type)}, where},
                when(inside, block({stmt.with(&Atomic::previous, found), {Store{cell, found}, where}})),
                {Let{previous, load(cell)}, where}});
}

Stmt place(const Stmt& stmt, const Facts& facts) {
  if (stmt.is<Block>()) return stmt;
  Expr inside = boolean(true);
  std::vector<Let> bindings;
  const Stmt result = map_fields(
      stmt, {.expr = [&](const Expr& expr) { return place_loads(expr, facts, stmt.is<While>() ? nullptr : &bindings); },
             .element =
                 [&](const Element& element) {
                   inside = both(inside, in_bounds(element, facts));
                   return placed(element);
                 }});
  Stmts steps;
  for (const Let& binding : bindings) steps.emplace_back(binding, stmt.where());
  steps.push_back(result.is<Atomic>() ? guard_atomic(result, inside) : when(inside, result));
  return block(steps);
}

}  // namespace

Launch place_accesses(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), place);
  return launch;
}

}  // namespace tegula
