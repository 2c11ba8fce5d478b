#include "passes/synchronise/open_branch.h"

#include "analysis/liveness.h"
#include "ir/loops.h"
#include "ir/visit.h"

namespace tegula {
namespace {

bool must_stay_closed(const Stmt& stmt) {
  return stmt.is<Jump, While, AwaitPhase, Shuffle, Barrier>() || (stmt.is<Atomic>() && stmt.as<Atomic>()->previous) ||
         (stmt.is<Allocate>() && stmt.as<Allocate>()->address);
}

class Opener {
 public:
  Opener(const Stmt& branch, const Dependence& on_thread) : branch_(branch), on_thread_(on_thread) {}

  /// `stmt`, for the threads in which `active` holds. That reads no memory.
  Stmt open(const Stmt& stmt, const Expr& active) {
    const SourceLocation& where = stmt.where();
    if (!stmt || stmt.is<Assume>()) return {};
    if (stmt.is<Allocate>()) return stmt;
    if (const auto* let = stmt.as<Let>()) {
      const Element cell{make_buffer(let->variable->name, let->variable->type, Scope::Local, {1}, where), {0}};
      return block({{Allocate{cell.buffer}, where},
                    assign(cell, number(0, cell.buffer->type), where),
                    guard(active, assign(cell, let->value, where)),
                    stmt.with(&Let::value, load(cell))});
    }
    if (const auto* inner = stmt.as<If>()) {
      if (!inner->condition->reads_memory) return open_sides(*inner, active, inner->condition);
      const Var taken("taken", DType::Bool);
      const Stmt binding = open({Let{taken, inner->condition}, where}, active);
      return block({binding, open_sides(*inner, active, taken)});
    }
    const auto* loop = stmt.as<For>();
    const bool is_uniform = loop && loop->kind == For::Kind::Serial && !on_thread_.of(loop->extent) &&
                            !uses_definitions_of(loop->extent, branch_);
    if (!is_uniform && !stmt.is<Block>()) return guard(active, stmt);
    return map_fields(stmt, {.stmt = [&](const Stmt& part) { return open(part, active); }});
  }

  std::set<const void*> guards;

 private:
  Stmt open_sides(const If& branch, const Expr& active, const Expr& taken) {
    return block({open(branch.then, both(active, taken)), open(branch.otherwise, both(active, negation(taken)))});
  }

  Stmt guard(const Expr& active, const Stmt& stmt) {
    Stmt guarded = when(active, stmt);
    if (guarded.is<If>()) guards.insert(guarded.id());
    return guarded;
  }

  const Stmt& branch_;
  const Dependence& on_thread_;
};

}  // namespace

OpenBranch open_branch(const Stmt& branch, const Dependence& on_thread) {
  if (any_of(branch, must_stay_closed)) return {};
  Opener opener(branch, on_thread);
  const Stmt steps = opener.open(branch, boolean(true));
  return {steps, std::move(opener.guards)};
}

}  // namespace tegula
