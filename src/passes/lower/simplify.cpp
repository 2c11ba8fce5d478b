// Puts indices, conditions and loop bounds in normal form, and drops what then does nothing. Arithmetic on data is left
// as the user wrote it, since it may wrap on purpose.
#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "analysis/effects.h"
#include "passes/lower/lower.h"
#include "passes/lower/lowering.h"

namespace tegula {
namespace {

/// Division that rounds toward zero is cheaper than division that rounds down, and the same on non-negative numbers.
Expr truncating(const Expr& expr, const Facts& facts) {
  return rewrite(expr, [&](const Expr& node) {
    if (node->op != Op::FloorDivide && node->op != Op::FloorModulo) return node;
    const Exprs& sides = node->operands;
    if (sides[1]->op == Op::ShiftLeft && sides[1]->operands[0].is(1) &&
        facts.bounds(sides[1]->operands[1]).most < bits_of(node->type) - 1) {
      return node->op == Op::FloorDivide ? binary(Op::ShiftRight, sides[0], sides[1]->operands[1])
                                         : binary(Op::BitAnd, sides[0], sides[1] - 1);
    }
    if (is_power_of_two(sides[1].constant().value_or(0)) || sides[0]->reads_memory) return node;
    if (facts.may_have_wrapped(sides[0])) return node;
    if (facts.bounds(sides[0]).least < 0 || facts.bounds(sides[1]).least < 0) return node;
    return binary(node->op == Op::FloorDivide ? Op::TruncDivide : Op::TruncModulo, sides[0], sides[1]);
  });
}

/// Drops from `index < limit` the terms that cannot carry it past a multiple that divides the limit. Neighbouring slots
/// then share one test.
Expr coarsened(const Expr& test, const Facts& facts) {
  if (test->op != Op::Less && test->op != Op::LessEqual) return test;
  if (const DType type = test->operands[0]->type; type != DType::Int32 && type != DType::Int64) return test;
  const bool is_lower_limit = test->op == Op::LessEqual && !test->operands[1].constant();
  const Expr& index = test->operands[is_lower_limit ? 1 : 0];
  const Expr limit = test->op == Op::Less ? test->operands[1]
                     : is_lower_limit     ? test->operands[0]
                                          : test->operands[1] + 1;
  if (index->op != Op::Add || test->reads_memory || !facts.cannot_wrap(test)) return test;
  const int64_t divisor = facts.divisor(limit);
  const int64_t step = std::min<int64_t>(divisor & -divisor, kLanes);
  if (step <= 1) return test;
  const Expr coarse = facts.simplify(index / step * step);
  if (coarse->size >= index->size) return test;
  return is_lower_limit ? limit <= coarse : coarse < limit;
}

Expr simplify_index(const Expr& expr, const Facts& facts) {
  return truncating(rewrite(facts.simplify(expr), [&](const Expr& node) { return coarsened(node, facts); }), facts);
}

Expr simplify_value(const Expr& expr, const Facts& facts) {
  if (expr->operands.empty()) return expr;
  if (!expr->reads_memory && !is_float(expr->type) && expr->size < kLargestChecked && facts.cannot_wrap(expr)) {
    // The normal form may add to a dividend what it then has no room for.
    if (Expr simple = simplify_index(expr, facts); facts.cannot_wrap(simple)) return simple;
  }
  // Dividing by a power of two is multiplying by another.
  if (int exponent = 0; expr->op == Op::Divide && bits_of(expr->type) >= 32 && expr->operands[1]->op == Op::Real &&
                        std::abs(std::frexp(expr->operands[1]->real, &exponent)) == 0.5 && std::abs(exponent) < 100) {
    return simplify_value(expr->operands[0], facts) * real(1 / expr->operands[1]->real, expr->type);
  }
  Exprs operands;
  for (const Expr& operand : expr->operands) {
    operands.push_back(expr->op == Op::Load ? simplify_index(operand, facts) : simplify_value(operand, facts));
  }
  return with_operands(expr, std::move(operands));
}

Stmt simplify_statement(const Stmt& stmt, const Facts& facts) {
  if (stmt.is<Assume>()) return {};
  if (const auto* loop = stmt.as<For>()) {
    const Expr extent = simplify_index(loop->extent, facts);
    return !loop->body || facts.bounds(extent).most <= 0 ? Stmt() : stmt.with(&For::extent, extent);
  }
  if (const auto* branch = stmt.as<If>()) {
    const Stmt result = when(simplify_value(branch->condition, facts), branch->then, branch->otherwise);
    return result.is<If>() ? Stmt(*result.as<If>(), stmt.where()) : result;
  }
  if (const auto* store = stmt.as<Store>()) {
    Element to = store->to;
    for (Expr& index : to.indices) index = simplify_index(index, facts);
    return {Store{to, simplify_value(store->value, facts)}, stmt.where()};
  }
  const bool addresses_only = has_only_addresses(stmt);
  return map_fields(stmt, {.expr = [&](const Expr& expr) {
                      return addresses_only ? simplify_index(expr, facts) : simplify_value(expr, facts);
                    }});
}

/// A sequence with one fence for two in a row, and one branch for two on the same condition. Between such branches the
/// device's compiler would keep each value that the first sets also for the threads that take neither.
Stmt joined(const Stmts& sequence) {
  const auto orders_proxies = [](const Stmt& stmt) {
    return stmt.is<Fence>() && stmt.as<Fence>()->kind == Fence::Kind::AsyncProxy;
  };
  const auto guard_of = [](const Stmt& stmt) {
    const auto* branch = stmt.as<If>();
    return branch && !branch->otherwise && !branch->condition->reads_memory ? branch->condition : Expr();
  };
  Stmts result;
  for (auto first = sequence.begin(); first != sequence.end();) {
    const Expr guard = guard_of(*first);
    const auto last = std::find_if_not(first + 1, sequence.end(), [&](const Stmt& next) {
      return !next ||
             (guard ? guard_of(next) && same(guard_of(next), guard) : orders_proxies(*first) && orders_proxies(next));
    });
    Stmts sides;
    for (auto one = first; guard && one != last; ++one) sides.push_back(*one ? one->as<If>()->then : Stmt());
    result.push_back(sides.size() > 1 ? first->with(&If::then, block(sides)) : *first);
    first = last;
  }
  return block(result);
}

/// Drops the bindings that nothing uses, going backwards so that a chain of them goes at once.
class Pruner {
 public:
  Stmt prune(const Stmt& stmt) {
    if (const auto* sequence = stmt.as<Block>()) {
      Stmts kept(sequence->body.size());
      for (size_t index = kept.size(); index-- > 0;) kept[index] = prune(sequence->body[index]);
      return joined(kept);
    }
    if (const auto* let = stmt.as<Let>(); let && !used_.contains(let->variable.get())) return {};
    if (const auto* allocate = stmt.as<Allocate>(); allocate && !used_.contains(allocate->buffer.get())) return {};
    Stmt pruned = map_fields(stmt, {.stmt = [&](const Stmt& inner) { return prune(inner); }});
    // Programs give a type to calls of functions that return nothing, and leave the result unused.
    if (const auto* call = stmt.as<Foreign>(); call && call->result && !used_.contains(call->result->buffer.get())) {
      pruned = stmt.with(&Foreign::result, std::nullopt);
    }
    const auto note = [&](const Expr& node) {
      used_.insert(node->op == Op::Load ? static_cast<const void*>(root(node->buffer).get()) : node.get());
    };
    visit_fields(pruned, {.expr = [&](const Expr& expr) { walk(expr, note); },
                          .buffer = [&](const Buffer& buffer) { used_.insert(root(buffer).get()); }});
    return pruned;
  }

 private:
  std::unordered_set<const void*> used_;
};

}  // namespace

Launch simplify(Launch launch, const Context& context) {
  launch.body = Pruner().prune(rewrite(launch.body, context.facts(launch), simplify_statement));
  return launch;
}

}  // namespace tegula
