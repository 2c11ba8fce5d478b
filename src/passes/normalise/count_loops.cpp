// Makes a counted loop of a `while` that steps a variable up to a bound.
//
//   p = t; while p < n: { f(A[p]); p += 128 }   =>   p = t; for k < ceildiv(n - t, 128): { f(A[t + 128 k]); p += 128 }
//
// Nothing is known of a variable, so its accesses would need guards. And since its sum may wrap, the device's compiler
// could not count the rounds, which it must do to unroll. Runs before any pass that asks what an index is made of.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/spans.h"
#include "analysis/values.h"
#include "ir/jumps.h"
#include "ir/traits.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// The constant that this statement adds to `counter`; 0 if it does something else.
int64_t step_of(const Stmt& stmt, const Expr& counter) {
  const auto* store = stmt.as<Store>();
  if (!store || store->to.buffer != counter->buffer || store->value->op != Op::Add) return 0;
  const Exprs& terms = store->value->operands;
  return same(terms[0], counter) ? terms[1].constant().value_or(0) : 0;
}

/// What `counter` holds after `before`, if they tell it without reading memory; else null.
Expr value_after(const Stmts& before, const Expr& counter) {
  const auto last = std::find_if(before.rbegin(), before.rend(),
                                 [&](const Stmt& stmt) { return effects_of(stmt).writes.contains(counter->buffer); });
  const auto* store = last == before.rend() ? nullptr : last->as<Store>();
  return store && !store->value->reads_memory ? store->value : Expr();
}

/// Whether it matters which rounds the threads run together, as it does if they pass values through a tile or a
/// shuffle.
bool needs_lockstep(const Stmt& body) {
  BufferSet read, updated;
  const auto exchanges = [&](const Stmt& stmt) {
    bool stores = false;
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->scope == Scope::Global || access.buffer->scope == Scope::Local) continue;
      stores = stores || access.kind == Access::Kind::Write;
      (access.kind == Access::Kind::Read ? read : updated).insert(root(access.buffer));
    }
    return stores || traits_of(stmt).names_threads;
  };
  return any_of(body, exchanges) || std::ranges::any_of(updated, [&](const Buffer& one) { return read.contains(one); });
}

/// What is known of the launch around a loop.
struct LoopSetting {
  BufferSet variables;
  Dependence on_thread;
  bool may_widen;  ///< A counter that leads to an index may get 64 bits later.
};

Stmt counted(const Stmt& stmt, const Stmts& before, const LoopSetting& setting, const Facts& facts) {
  constexpr int64_t kLargestStep = 1 << 16;
  const While& loop = *stmt.as<While>();
  if (loop.condition->op != Op::Less || !loop.body) return stmt;
  const Expr& counter = loop.condition->operands[0];
  const Expr& bound = loop.condition->operands[1];
  if (counter->op != Op::Load || counter->type != DType::Int32 || !setting.variables.contains(counter->buffer) ||
      bound->reads_memory || jumps_out(loop.body) || any_of(loop.body, is_collective)) {
    return stmt;
  }
  const Stmts parts = statements_of(loop.body);
  const int64_t step = step_of(parts.back(), counter);
  const Expr start = value_after(before, counter);
  const Stmt work = block({parts.begin(), parts.end() - 1});
  if (step < 1 || step > kLargestStep || !start || effects_of(work).writes.contains(counter->buffer)) return stmt;
  // From a start that is not negative, the distance to the bound cannot overflow.
  if (facts.may_have_wrapped(start)) return stmt;
  const Expr is_countable = facts.simplify(start >= 0);
  // A counter of 64 bits goes on where the count below stops, so the loop itself must run what is left.
  const bool may_go_on = setting.may_widen && bound.constant().value_or(INT32_MAX) > INT32_MAX - step;
  if ((setting.on_thread.of(is_countable) || may_go_on) && needs_lockstep(work)) return stmt;

  // Nor can rounding it up: a loop that ends has no round whose step leaves the type.
  const Expr span = maximum(minimum(bound, INT32_MAX - step + 1), start) - start;
  const Var round("round");
  const Expr position = start + round * step;
  // Other arithmetic stays on the variable, where it may wrap.
  const Stmt body = rewrite_elements(work, [&](Element element) {
    for (Expr& index : element.indices) {
      if (same(index, counter)) index = position;
    }
    return element;
  });
  const For rounds{.variable = round,
                   .extent = (span + (step - 1)) / step,
                   .body = block({{Assume{position < bound}, stmt.where()}, body, parts.back()})};
  if (may_go_on) return block({when(is_countable, {rounds, stmt.where()}), duplicate(stmt)});
  return when(is_countable, {rounds, stmt.where()}, duplicate(stmt));
}

}  // namespace

Launch count_loops(Launch launch, const Context& context) {
  if (!contains<While>(launch.body)) return launch;
  const LoopSetting setting{plain_variables(launch.body), Dependence::on_thread(launch), may_be_huge(context.program)};
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (!stmt.is<Block>()) return stmt;
    Stmts parts;
    for (const Stmt& part : statements_of(stmt))
      parts.push_back(part.is<While>() ? counted(part, parts, setting, site.facts) : part);
    return block(parts);
  });
  return launch;
}

}  // namespace tegula
