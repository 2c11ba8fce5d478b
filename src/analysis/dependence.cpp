#include "analysis/dependence.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/facts.h"
#include "ir/loops.h"

namespace tegula {

struct Dependence::Control {
  bool dependent = false;
  const Stmt* loop = nullptr;        ///< The innermost For or While.
  BufferSet* team_locals = nullptr;  ///< Inside a Team: the buffers allocated in it.
};

Dependence::Dependence(const Stmt& body, std::function<bool(const Expr&)> is_source)
    : Dependence(body, std::move(is_source), false, {}) {}

Dependence Dependence::on_variables(const Stmt& body, std::vector<Var> sources) {
  return {body, [sources = std::move(sources)](const Expr& node) {
            return std::ranges::count(sources, node.get(), &Expr::get) > 0;
          }};
}

Dependence Dependence::on_data(const Stmt& body) {
  return {body, [](const Expr& node) { return node->op == Op::Load; }};
}

Dependence::Dependence(const Stmt& body, std::function<bool(const Expr&)> is_source, bool trusts_collectives,
                       std::unordered_set<const void*> ignored)
    : is_source_(std::move(is_source)), trusts_collectives_(trusts_collectives), ignored_(std::move(ignored)) {
  for (size_t known = SIZE_MAX; known != marked_.size();) {
    known = marked_.size();
    visit(body, {});
  }
}

Dependence Dependence::on_thread(const Launch& launch, std::unordered_set<const void*> ignored) {
  const auto names_thread = [thread = launch.thread, warp = launch.warp, lane = launch.lane](const Expr& node) {
    return node.get() == thread.get() || node.get() == warp.get() || node.get() == lane.get();
  };
  return {launch.body, names_thread, true, std::move(ignored)};
}

Dependence Dependence::on_lane(const Launch& launch, int warp_size) {
  const Facts facts =
      Facts().within(launch.lane, warp_size).within(launch.warp, ceil_divide(launch.threads, warp_size));
  const Substitution apart{{launch.thread, launch.warp * warp_size + launch.lane}};
  const auto in_lanes = [&](const Expr& expr) {
    return uses(expr, launch.thread) ? facts.simplify(substitute(expr, apart)) : expr;
  };
  const Stmt body = rewrite(launch.body, [&](const Stmt& stmt) {
    const auto* team = stmt.as<Team>();
    if (team && team->first % warp_size == 0 && team->count % warp_size == 0) return team->body;
    return map_fields(stmt, {.expr = in_lanes});
  });
  return {body, [lane = launch.lane](const Expr& node) { return node.get() == lane.get(); }, true, {}};
}

bool Dependence::of(const Expr& expr) const {
  if (expr->op == Op::Variable) return marked_.contains(expr.get()) || is_source_(expr);
  if (expr->op == Op::Load && (of(expr->buffer) || is_source_(expr))) return true;
  if (expr->op == Op::Call && expr->function == Function::Elect) return true;
  return std::ranges::any_of(expr->operands, [&](const Expr& operand) { return of(operand); });
}

bool Dependence::within(const Stmt& stmt) const {
  bool found = false;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found = found || within(inner); },
                      .expr = [&](const Expr& expr) { found = found || of(expr); }});
  return found;
}

void Dependence::visit(const Stmt& stmt, Control control) {
  if (ignored_.contains(stmt.id())) return;
  bool own = false;
  visit_fields(stmt, {.expr = [&](const Expr& expr) { own = own || of(expr); }});
  const auto mark_control = [&](const Stmt& owner) {
    if (!trusts_collectives_ || !is_collective(owner)) marked_.insert(owner.id());
  };

  if (stmt.is<Atomic, Shuffle>() || (own && stmt.is<Let>())) {
    visit_fields(stmt, {.definition = [&](const Var& variable) { marked_.insert(variable.get()); }});
  } else if (own && stmt.is<If, For, While>()) {
    mark_control(stmt);
  } else if (stmt.is<Jump>() && control.dependent && control.loop) {
    mark_control(*control.loop);
  } else if (const auto* allocate = stmt.as<Allocate>()) {
    if (control.team_locals) control.team_locals->insert(allocate->buffer);
    if (own) marked_.insert(allocate->buffer.get());
  }
  for (const Access& access : own_accesses(stmt)) {
    if (access.kind == Access::Kind::Read || access.buffer->scope != Scope::Local || stmt.is<RingStep>()) continue;
    const bool some_threads = control.team_locals && !control.team_locals->contains(root(access.buffer));
    if (own || control.dependent || some_threads || !stmt.is<Store>()) marked_.insert(root(access.buffer).get());
  }

  BufferSet locals;
  if (stmt.is<Team>()) control.team_locals = &locals;
  if (stmt.is<For, While>()) control.loop = &stmt;
  control.dependent = control.dependent || steers(stmt) || stmt.is<Parallel>();
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner, control); }});
}

}  // namespace tegula
