// Gives each innermost loop a copy without bounds guards, for the runs in which it stays inside its tensors.
//
//   for j < 64: y[j] = X[s + j]   =>   if 0 <= s and s + 63 < n: (the loop, assuming so)   else: (the loop)
//
// Runs before place_accesses, which then finds nothing to guard in the first copy. Host compilers vectorise that one.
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

  /// Holds, before the loop, only if all of `guards()` hold throughout it.
  Expr condition() const {
    Expr all = boolean(true);
    for (const Expr& test : tests_) all = both(all, test);
    return all;
  }
  const std::set<Expr, ExprOrder>& guards() const { return guards_; }

 private:
  bool is_known_outside(const Expr& expr) const {
    bool known = !expr->reads_memory;
    walk(expr, [&](const Expr& node) { known &= !defined_.contains(node.get()); });
    return known;
  }

  /// The least and the most that `index` can be, in 64 bits.
  std::optional<std::pair<Expr, Expr>> range_of(const Expr& index) const {
    const Expr& variable = loop_.variable;
    const auto at = [&](const Expr& value) { return substitute(index, {{variable, cast(variable->type, value)}}); };
    const Expr first = cast(DType::Int64, at(0));
    if (const auto step = inside_.simplify(at(variable + 1) - index).constant()) {
      const Expr last = first + (cast(DType::Int64, loop_.extent) - 1) * *step;
      return *step < 0 ? std::pair(last, first) : std::pair(first, last);
    }
    const Interval moves = inside_.bounds(index - at(0));
    if (moves.least < INT32_MIN || moves.most > INT32_MAX) return std::nullopt;
    return std::pair(first + moves.least, first + moves.most);
  }

  void add(const Expr& index, const Expr& extent) {
    if (index->type != DType::Int32 && index->type != DType::Int64) return;
    if (!is_known_outside(index) || !is_known_outside(extent)) return;
    const auto range = range_of(index);
    if (!range) return;
    require(index >= 0, range->first >= 0);
    require(index < extent, range->second < cast(DType::Int64, extent));
  }

  void require(const Expr& guard, const Expr& test) {
    const Expr simple = outside_.simplify(test);
    if (simple.is(0) || inside_.prove(guard)) return;
    guards_.insert(guard);
    tests_.insert(simple);
  }

  const For& loop_;
  Facts outside_, inside_;
  std::set<const ExprNode*> defined_;
  std::set<Expr, ExprOrder> guards_, tests_;
};

Stmt hoist(const Stmt& stmt, const Facts& facts) {
  if (!stmt.is<For>() || contains<For, While, Gemm>(stmt.as<For>()->body)) return stmt;
  For loop = *stmt.as<For>();
  loop.body = inline_indices(loop.body);
  const GuardHoister hoister(loop, facts);
  Stmts unguarded;
  for (const Expr& guard : hoister.guards()) unguarded.emplace_back(Assume{guard}, stmt.where());
  unguarded.push_back(loop.body);
  const Stmt general(loop, stmt.where());
  return when(hoister.condition(), general.with(&For::body, block(unguarded)), general);
}

}  // namespace

Launch hoist_guards(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), hoist);
  return launch;
}

}  // namespace tegula
