// On a target whose only barrier is the whole block's, lifts a team's barriers out of the team.
//
//   team { a; for k: { barrier; b } }   =>   team { a }; for k: { barrier; team { b } }
//
// Every thread then follows the control flow around a barrier, so that must not depend on anything the team computes.
// Teams that ran side by side now take turns, which nothing can tell where they have no way to signal each other.
#include "analysis/dependence.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

bool is_team_barrier(const Stmt& stmt) { return stmt.is<Barrier>() && stmt.as<Barrier>()->span == Barrier::Span::Team; }

class Lifter {
 public:
  Lifter(const Stmt& team, const Dependence& on_team, const Target& target)
      : team_(team), on_team_(on_team), target_(target) {}

  Stmt lift(const Stmt& body) const {
    Stmts rest = statements_of(body);
    Stmts lifted;
    while (any_of(block(rest), is_team_barrier)) {
      const Stmt first = rest.front();
      rest.erase(rest.begin());
      Var result;
      visit_fields(first, {.definition = [&](const Var& variable) { result = variable; }});
      if (is_team_barrier(first) || first.is<Allocate>() || (first.is<Let>() && !on_team_.within(first))) {
        lifted.push_back(first);
      } else if (any_of(first, is_team_barrier)) {
        bool is_private = contains<Jump>(first);
        visit_fields(first, {.expr = [&](const Expr& expr) { is_private = is_private || on_team_.of(expr); }});
        if (is_private) refuse(first);
        lifted.push_back(map_fields(first, {.stmt = [&](const Stmt& inner) { return lift(inner); }}));
      } else if (result && !first.is<For, Parallel>()) {
        // A value that the team binds reaches its later parts through a variable.
        const SourceLocation& where = first.where();
        const Element cell{make_buffer(result->name, result->type, Scope::Local, {1}, where), {0}};
        lifted.emplace_back(Allocate{cell.buffer}, where);
        lifted.push_back(assign(cell, number(0, result->type), where));
        lifted.push_back(in_team(duplicate(block({first, assign(cell, result, where)}))));
        lifted.emplace_back(Let{result, load(cell)}, where);
      } else {
        lifted.push_back(in_team(first));
      }
    }
    lifted.push_back(in_team(block(rest)));
    return block(lifted);
  }

 private:
  Stmt in_team(const Stmt& body) const { return body ? team_.with(&Team::body, body) : body; }

  [[noreturn]] void refuse(const Stmt& control) const {
    const Team& team = *team_.as<Team>();
    throw UnsupportedError(control.where(), "{} has no barrier for threads {} to {} alone", target_.name, team.first,
                           team.first + team.count - 1)
        .hint(
            "let the whole block run this, or keep its bounds and conditions free of thread indices, loads and jumps");
  }

  const Stmt& team_;
  const Dependence& on_team_;
  const Target& target_;
};

}  // namespace

Launch widen_barriers(Launch launch, const Context& context) {
  const Target& target = context.target;
  if (target.named_barriers > 1) return launch;
  launch.body = rewrite_each<Team>(launch.body, [&](const Team& team, const Stmt& stmt) {
    if (team.count == launch.threads || !any_of(stmt, is_team_barrier)) return stmt;
    if (team.count == 1 || (team.count == target.warp_size && team.first % target.warp_size == 0)) {
      return rewrite(stmt, [&](const Stmt& inner) {
        return !is_team_barrier(inner) ? inner
               : team.count == 1       ? Stmt()
                                       : inner.with(&Barrier::span, Barrier::Span::Warp);
      });
    }
    const Dependence on_team(block({launch.body, stmt}), [&](const Expr& node) {
      return node->op == Op::Load || node.get() == launch.thread.get();
    });
    return Lifter(stmt, on_team, target).lift(team.body);
  });
  return launch;
}

}  // namespace tegula
