// Splits each innermost loop into the iterations that are sure to stay inside their tensors, and the rest.
//
//   for j < 64: y[j] = X[s + j]   =>   inside = clamp(n - s, 0, 64) if 0 <= s else 0
//                                      for j < inside: (the body, assuming 0 <= s + j < n)
//                                      for j from inside to 64: (the body)
//
// Runs before place_accesses, which then finds nothing to guard in the first loop. Host compilers vectorise that one.
#include <algorithm>

#include "analysis/effects.h"
#include "passes/passes.h"

namespace tegula {
namespace {

constexpr int64_t kLargestInlined = 32;

/// Puts index arithmetic where it is used, so that each index shows how it moves with the loop.
Stmt inline_indices(const Stmt& body) {
  Substitution values;
  walk(body, [&](const Stmt& stmt) {
    const auto* let = stmt.as<Let>();
    if (!let || !is_signed(let->value->type) || let->value->reads_memory) return;
    const Expr value = substitute(let->value, values);
    if (value->size <= kLargestInlined) values.emplace_back(let->variable, value);
  });
  return values.empty() ? body : substitute(body, values);
}

class GuardHoister {
 public:
  GuardHoister(const For& loop, const Facts& facts)
      : loop_(loop), outside_(facts), inside_(facts.within(loop.variable, loop.extent)) {
    walk(loop.body, [&](const Stmt& stmt) {
      visit_fields(stmt, {.definition = [&](const Var& variable) { defined_.insert(variable.get()); }});
    });
    walk(loop.body, [&](const Stmt& stmt) {
      for (const Access& access : own_accesses(stmt)) {
        if (access.buffer->scope != Scope::Global) continue;
        for (size_t axis = 0; axis < access.starts.size(); ++axis) add(access.starts[axis], access.buffer->shape[axis]);
      }
    });
  }

  /// A number of iterations, from the first on, in which all of `guards()` hold.
  Expr count_inside() const {
    Expr all = boolean(true);
    for (const Expr& test : tests_) all = both(all, test);
    Expr count = cast(DType::Int64, loop_.extent);
    for (const Expr& limit : limits_) count = minimum(count, limit);
    return outside_.simplify(select(all, cast(loop_.variable->type, maximum(count, 0)), 0));
  }
  const std::set<Expr, ExprOrder>& guards() const { return guards_; }

 private:
  bool is_known_outside(const Expr& expr) const {
    bool known = !expr->reads_memory;
    walk(expr, [&](const Expr& node) { known &= !defined_.contains(node.get()); });
    return known;
  }

  void add(const Expr& index, const Expr& extent) {
    if (index->type != DType::Int32 && index->type != DType::Int64) return;
    if (!is_known_outside(index) || !is_known_outside(extent)) return;
    const Expr& variable = loop_.variable;
    const Expr start = substitute(index, {{variable, 0}});
    const Expr first = cast(DType::Int64, start);
    const Expr room = cast(DType::Int64, extent) - first;
    const int64_t step = inside_.simplify(substitute(index, {{variable, variable + 1}}) - index).constant().value_or(0);
    if (step != 0) {
      require(index >= 0, first >= 0, step < 0 ? first / -step + 1 : Expr());
      require(index < extent, step < 0 ? room > 0 : boolean(true), step > 0 ? (room + (step - 1)) / step : Expr());
    } else if (const Interval moves = inside_.bounds(index - start);
               moves.least >= INT32_MIN && moves.most <= INT32_MAX) {
      require(index >= 0, first + moves.least >= 0);
      require(index<extent, room> moves.most);
    }
  }

  /// Notes that if `test` holds, so does `guard`: in every iteration, or in those before `limit`.
  void require(const Expr& guard, const Expr& test, const Expr& limit = {}) {
    if (inside_.prove(guard) || outside_.prove(negation(test))) return;
    guards_.insert(guard);
    tests_.insert(outside_.simplify(test));
    if (limit) limits_.insert(outside_.simplify(limit));
  }

  const For& loop_;
  Facts outside_, inside_;
  std::set<const ExprNode*> defined_;
  std::set<Expr, ExprOrder> guards_, tests_, limits_;
};

Stmt hoist(const Stmt& stmt, const Facts& facts) {
  if (!stmt.is<For>() || contains<For, While, Jump, Gemm>(stmt.as<For>()->body)) return stmt;
  For loop = *stmt.as<For>();
  loop.body = inline_indices(loop.body);
  const SourceLocation& where = stmt.where();
  const Stmt whole(loop, where);
  const GuardHoister hoister(loop, facts);
  if (hoister.guards().empty()) return whole;

  Stmts unguarded;
  for (const Expr& guard : hoister.guards()) unguarded.emplace_back(Assume{guard}, where);
  unguarded.push_back(loop.body);
  const Var inside("inside", loop.variable->type);
  const Stmt rest = substitute(loop.body, {{loop.variable, loop.variable + inside}});
  return block({{Let{inside, hoister.count_inside()}, where},
                whole.with(&For::extent, inside).with(&For::body, block(unguarded)),
                whole.with(&For::extent, loop.extent - inside).with(&For::body, rest)});
}

}  // namespace

Launch hoist_guards(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), hoist);
  return launch;
}

}  // namespace tegula
