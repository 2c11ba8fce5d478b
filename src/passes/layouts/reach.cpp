#include "passes/layouts/reach.h"

#include <algorithm>

#include "analysis/effects.h"
#include "ir/traits.h"

namespace tegula::layouts {
namespace {

using Kind = FragmentUse::Kind;

/// Whether an iteration may read what an earlier one of its thread left in a variable.
bool carries_variables(const Parallel& loop) {
  BufferSet fresh;
  walk(loop.body, [&](const Stmt& stmt) {
    if (stmt.is<Allocate>()) fresh.insert(stmt.as<Allocate>()->buffer);
  });
  const Effects whole = effects_of(loop.body);
  for (const Stmt& stmt : statements_of(loop.body)) {
    const auto is_carried = [&](const Buffer& read) {
      return read->scope == Scope::Local && whole.writes.contains(read) && !fresh.contains(read);
    };
    if (std::ranges::any_of(effects_of(stmt).reads, is_carried)) return true;
    if (const Buffer to = stmt.is<Store>() ? stmt.as<Store>()->to.buffer : nullptr; to && same(to->shape, Exprs{1}))
      fresh.insert(to);
  }
  return false;
}

}  // namespace

bool Reach::holds(const Loop& loop, const FragmentUse& use, const FragmentLayouts& layouts) const {
  // Where only some threads run a store, the other holders would miss it.
  const auto diverges = [&](const Stmt& stmt) { return on_thread_.steers(stmt); };
  if (use.kind == Kind::Write && !loop.is_parallel() && any_of(loop.stmt, diverges)) return false;
  return held_slot(loop.layout.value(), layouts.at(use.fragment()), use.access, use.kind == Kind::Write, Var("slot"))
      .has_value();
}

bool Reach::misfits(const Loop& loop, const FragmentUse& use, const FragmentLayouts& layouts) const {
  const bool can_be_copied = loop.team.contains(threads_of(layouts.at(use.fragment()))) && use.kind != Kind::Update;
  return !can_be_copied && !holds(loop, use, layouts);
}

bool Reach::outlives(const Loop& loop, const Buffer& written) const {
  return written->scope == Scope::Local && liveness_.is_live_after(loop.stmt, written);
}

BufferSet Reach::out_of_reach(const Loop& loop, const FragmentLayouts& layouts) const {
  BufferSet moved;
  for (const FragmentUse& use : loop.uses) {
    if (!moved.contains(use.fragment()) && !holds(loop, use, layouts)) moved.insert(use.fragment());
  }
  if (!loop.is_parallel() || !loop.layout.value().is_replicated()) return moved;
  // Only the first copy of an iteration writes memory, so the others must not compute from what it writes.
  const Effects effects = effects_of(loop.stmt);
  const bool feeds_back = std::ranges::any_of(effects.reads, [&](const Buffer& read) {
    const bool in_memory = read->scope == Scope::Global || read->scope == Scope::Shared || moved.contains(read);
    return in_memory && effects.clobbers_in_place(read);
  });
  // Nor may copies that the user did not ask for count an iteration again in a variable.
  const Parallel& parallel = *loop.stmt.as<Parallel>();
  const auto outlives_loop = [&](const Buffer& written) { return outlives(loop, written); };
  const bool must_run_once =
      feeds_back ||
      (!parallel.annotated && (carries_variables(parallel) || std::ranges::any_of(effects.writes, outlives_loop)));
  for (const FragmentUse& use : loop.uses) {
    if (must_run_once && use.kind == Kind::Write) moved.insert(use.fragment());
  }
  return moved;
}

bool Reach::shows_threads(const Loop& loop) const {
  const Parallel& parallel = *loop.stmt.as<Parallel>();
  const Effects effects = effects_of(loop.stmt);
  bool shows = carries_variables(parallel) || contains<Shuffle>(loop.stmt);
  for (const Buffer& written : effects.writes) shows = shows || outlives(loop, written);
  for (const Buffer& read : effects.reads)
    shows = shows || (read->scope == Scope::Local && !effects.writes.contains(read) && on_thread_.of(read));
  std::set<const ExprNode*> own;
  walk(loop.stmt, [&](const Stmt& stmt) {
    visit_fields(stmt, {.definition = [&](const Var& variable) { own.insert(variable.get()); }});
  });
  walk_exprs(loop.stmt, [&](const Expr& node) {
    shows = shows || (node->op == Op::Variable && !own.contains(node.get()) && on_thread_.of(node));
  });
  return shows;
}

}  // namespace tegula::layouts
