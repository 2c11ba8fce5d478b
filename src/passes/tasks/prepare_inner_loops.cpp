// Clears each innermost loop of what keeps host compilers from vectorising it. Reads of a tile that are the same in
// every iteration move out. Then the iterations that are sure to stay inside their tensors get a loop of their own:
//
//   for j < 64: y[j] = X[s + j]   =>   inside = clamp(n - s, 0, 64) if 0 <= s else 0
//                                      for j < inside: (the body, assuming 0 <= s + j < n)
//                                      for j from inside to 64: (the body)
//
// Runs before place_accesses, which then finds nothing to guard in the first loop.
#include <algorithm>

#include "analysis/effects.h"
#include "passes/tasks/tasks.h"

namespace tegula {
namespace {

constexpr int64_t kLargestInlined = 32;
/// The time that compilers take to vectorise a loop grows steeply with the number of its accesses.
constexpr size_t kMostVectorAccesses = 64;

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

/// Tells which expressions have a meaning before a loop's body runs.
class OuterScope {
 public:
  explicit OuterScope(const Stmt& body) {
    walk(body, [&](const Stmt& stmt) {
      visit_fields(stmt, {.definition = [&](const Var& variable) { defined_.insert(variable.get()); }});
    });
  }

  bool knows(const Expr& expr) const {
    bool known = !expr->reads_memory;
    walk(expr, [&](const Expr& node) { known &= !defined_.contains(node.get()); });
    return known;
  }

 private:
  std::set<const ExprNode*> defined_;
};

/// The loop's body, with Lets added to `before` for its unchanging reads. Under a mask, GCC cannot vectorise those.
Stmt hoist_reads(const For& loop, const Facts& facts, const SourceLocation& where, Stmts& before) {
  const OuterScope outer(loop.body);
  const Effects effects = effects_of(loop.body);
  std::map<Expr, Var, ExprOrder> hoisted;
  return rewrite_exprs(loop.body, [&](const Expr& node) -> Expr {
    if (node->op != Op::Load || node->buffer->scope == Scope::Global || node->buffer->scope == Scope::Local)
      return node;
    if (effects.writes.contains(root(node->buffer))) return node;
    for (size_t axis = 0; axis < node->operands.size(); ++axis) {
      const Expr& index = node->operands[axis];
      if (!outer.knows(index) || uses(index, loop.variable)) return node;
      if (!facts.prove(both(index >= 0, index < node->buffer->shape[axis]))) return node;
    }
    const auto [entry, is_new] = hoisted.try_emplace(node, node->buffer->name + "_value", node->type);
    if (is_new) before.emplace_back(Let{entry->second, node}, where);
    return entry->second;
  });
}

class GuardHoister {
 public:
  GuardHoister(const For& loop, const Facts& facts)
      : loop_(loop), outer_(loop.body), outside_(facts), inside_(facts.within(loop.variable, loop.extent)) {
    const bool tests_tiles = contains<Assert>(loop.body);
    walk(loop.body, [&](const Stmt& stmt) {
      for (const Access& access : own_accesses(stmt)) {
        if (access.buffer->scope != Scope::Global && !tests_tiles) continue;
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
  void add(const Expr& index, const Expr& extent) {
    if (index->type != DType::Int32 && index->type != DType::Int64) return;
    if (!outer_.knows(index) || !outer_.knows(extent)) return;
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
  OuterScope outer_;
  Facts outside_, inside_;
  std::set<Expr, ExprOrder> guards_, tests_, limits_;
};

Stmt split_at_edge(const For& loop, const Facts& facts, const SourceLocation& where) {
  Stmt whole(loop, where);
  const GuardHoister hoister(loop, facts);
  if (hoister.guards().empty()) return whole;

  Stmts unguarded;
  const Facts in_loop = facts.within(loop.variable, loop.extent);
  Facts guarded = in_loop;
  for (const Expr& guard : hoister.guards()) guarded = guarded.after(unguarded.emplace_back(Assume{guard}, where));
  unguarded.push_back(rewrite_each<Assert>(loop.body, [&](const Assert& test, const Stmt& stmt) {
    return guarded.prove(test.condition) && !in_loop.prove(test.condition) ? Stmt() : stmt;
  }));
  const Var inside("inside", loop.variable->type);
  const Stmt rest = substitute(loop.body, {{loop.variable, loop.variable + inside}});
  return block({{Let{inside, hoister.count_inside()}, where},
                whole.with(&For::extent, inside).with(&For::body, block(unguarded)),
                whole.with(&For::extent, loop.extent - inside).with(&For::body, rest)});
}

Stmt prepare(const Stmt& stmt, const Facts& facts) {
  if (!stmt.is<For>() || contains<For, While, Jump, Gemm>(stmt.as<For>()->body)) return stmt;
  For loop = *stmt.as<For>();
  size_t accesses = 0;
  walk(loop.body, [&](const Stmt& stmt) { accesses += own_accesses(stmt).size(); });
  if (accesses > kMostVectorAccesses) return stmt.with(&For::kind, For::Kind::Serial);
  Stmts steps;
  loop.body = inline_indices(loop.body);
  loop.body = hoist_reads(loop, facts, stmt.where(), steps);
  steps.push_back(split_at_edge(loop, facts, stmt.where()));
  return block(steps);
}

}  // namespace

Launch prepare_inner_loops(Launch launch, const Context& context) {
  launch.body = rewrite(launch.body, context.facts(launch), prepare);
  return launch;
}

}  // namespace tegula
