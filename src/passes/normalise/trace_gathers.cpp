// Lets a gather read its row numbers and masks from their tensor, where the user first put them in a fragment.
//
//   parallel i: rows[i] = Table[i];  parallel i, j: tile[i, j] = A[rows[i], j]
//   =>  parallel i: rows[i] = Table[i];  parallel i, j: { row = Table[i]; tile[i, j] = A[row, j] }
//
// The fragment would tie the gather to its own layout, or go through shared memory, and would keep the gather from
// running ahead. Runs after `normalise_loops`, which makes one store of a guarded load.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

/// What every element of a fragment holds, in terms of its indices.
struct Recipe {
  std::vector<Var> axes;
  Expr value;
};
using Recipes = std::map<Buffer, Recipe, BufferOrder>;

Expr follow(const Expr& expr, const Recipes& recipes) {
  return rewrite_loads(expr, [&](const Expr& node) {
    const auto found = recipes.find(node->buffer);
    if (found == recipes.end()) return node;
    Substitution point;
    for (size_t axis = 0; axis < node->operands.size(); ++axis)
      point.emplace_back(found->second.axes[axis], node->operands[axis]);
    return substitute(found->second.value, point);
  });
}

class GatherTracer {
 public:
  explicit GatherTracer(const Launch& launch) : launch_(launch), effects_(effects_of(launch.body)) {}

  /// `recipes` hold at the start of `stmt`.
  Stmt visit(const Stmt& stmt, Recipes recipes) const {
    if (stmt.is<Parallel>()) return is_plain_load(stmt) ? with_recipes(stmt, recipes) : stmt;
    if (!stmt.is<Block>()) {
      if (!recipes.empty()) forget(stmt, recipes);
      return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return visit(inner, recipes); }});
    }
    Stmts parts = statements_of(stmt);
    for (Stmt& part : parts) {
      part = visit(part, recipes);
      if (!recipes.empty()) forget(part, recipes);
      if (part.is<Parallel, Copy>()) learn(part.is<Copy>() ? as_parallel(part) : part, recipes);
    }
    return block(parts);
  }

 private:
  static void forget(const Stmt& stmt, Recipes& recipes) {
    const Effects effects = effects_of(stmt);
    const auto is_changed = [&](const Buffer& read) { return effects.clobbers_in_place(read); };
    std::erase_if(recipes, [&](const auto& entry) {
      return effects.writes.contains(entry.first) ||
             std::ranges::any_of(effects_of(entry.second.value).reads, is_changed);
    });
  }

  /// Whether it is short, and the same whenever and by whichever thread it is computed.
  bool can_repeat(const Expr& value) const {
    constexpr int64_t kLongest = 96;
    const auto is_steady = [&](const Buffer& read) { return read->scope == Scope::Global && !effects_.clobbers(read); };
    return value->size <= kLongest && std::ranges::all_of(effects_of(value).reads, is_steady) && !on_thread_.of(value);
  }

  void learn(const Stmt& stmt, Recipes& recipes) const {
    const Parallel& loop = *stmt.as<Parallel>();
    const Stmts parts = statements_of(loop.body);
    if (!std::ranges::all_of(parts, &Stmt::is<Let, Store>)) return;
    Substitution named;
    for (const Stmt& part : parts) {
      if (const auto* let = part.as<Let>()) {
        named.emplace_back(let->variable, follow(substitute(let->value, named), recipes));
        continue;
      }
      const Store& store = *part.as<Store>();
      const Buffer& to = store.to.buffer;
      const Expr value = follow(substitute(store.value, named), recipes);
      forget(part, recipes);
      const bool fills =
          same(store.to.indices, Exprs(loop.axes.begin(), loop.axes.end())) && same(to->shape, loop.extents);
      if (fills && to->scope == Scope::Fragment && !to->base && !is_float(to->type) && can_repeat(value))
        recipes.emplace(to, Recipe{loop.axes, value});
    }
  }

  static Stmt with_recipes(const Stmt& gather, const Recipes& recipes) {
    if (recipes.empty()) return gather;
    Stmts parts;
    std::map<Expr, Var, ExprOrder> names;
    const auto named = [&](const Expr& node) -> Expr {
      if (!recipes.contains(node->buffer) || !is_certain(node, gather)) return follow(node, recipes);
      const auto [name, is_new] = names.try_emplace(node, node->buffer->name, node->type);
      if (is_new) parts.emplace_back(Let{name->second, follow(node, recipes)}, gather.where());
      return name->second;
    };
    for (const Stmt& part : statements_of(gather.as<Parallel>()->body)) {
      const Stmt traced = map_fields(part, {.expr = [&](const Expr& expr) { return rewrite_loads(expr, named); }});
      parts.push_back(traced);
    }
    return gather.with(&Parallel::body, block(parts));
  }

  /// Whether the element is in its fragment at every iteration, so that it may be read ahead of any mask.
  static bool is_certain(const Expr& read, const Stmt& gather) {
    const Parallel& loop = *gather.as<Parallel>();
    Facts facts;
    for (size_t axis = 0; axis < loop.axes.size(); ++axis) facts = facts.within(loop.axes[axis], loop.extents[axis]);
    return facts.prove(is_inside(element_of(read)));
  }

  const Launch& launch_;
  Effects effects_;
  Dependence on_thread_ = Dependence::on_thread(launch_);
};

}  // namespace

Launch trace_gathers(Launch launch, const Context& /*context*/) {
  const auto reads_fragment = [](const Stmt& stmt) {
    return stmt.is<Parallel>() && is_plain_load(stmt) &&
           std::ranges::count(effects_of(stmt).reads, Scope::Fragment, &BufferNode::scope) > 0;
  };
  if (any_of(launch.body, reads_fragment)) launch.body = GatherTracer(launch).visit(launch.body, {});
  return launch;
}

}  // namespace tegula
