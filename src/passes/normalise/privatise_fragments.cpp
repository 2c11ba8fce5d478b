// Makes a local array of a fragment in which each thread keeps values of its own: no tile operation touches it, no
// index names a thread, and several threads at once store different values to one element. As a tile that would be a
// race. Runs before anything asks which values differ between threads.
#include <algorithm>
#include <numeric>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "ir/traits.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

struct PrivateUses {
  const Var& thread;
  Dependence on_thread;
  BufferSet tiles;      ///< Used in some way that only a tile can be.
  BufferSet contested;  ///< Several threads store their own values to one element.

  /// `threads` are those that surely run `stmt` if any does.
  void visit(const Stmt& stmt, std::vector<int64_t> threads) {
    if (!stmt) return;
    if (!stmt.is<Block, Team, If, For, While, Let, Store>()) return tiles.merge(buffers_in(stmt));
    for (const Access& access : own_accesses(stmt)) {
      const bool names_thread = std::ranges::any_of(access.starts, [&](const Expr& at) { return on_thread.of(at); });
      if (names_thread || access.buffer->base) tiles.insert(root(access.buffer));
    }
    if (const auto* store = stmt.as<Store>(); store && threads.size() > 1 && on_thread.of(store->value))
      contested.insert(store->to.buffer);
    if (const auto* branch = stmt.as<If>(); branch && on_thread.of(branch->condition)) {
      const auto passes = evaluate(branch->condition, {{thread, threads}}, threads.size());
      std::vector<int64_t> taking, others;
      for (size_t index = 0; passes && index < threads.size(); ++index)
        ((*passes)[index] != 0 ? taking : others).push_back(threads[index]);
      visit(branch->then, taking);
      return visit(branch->otherwise, others);
    }
    if (on_thread.steers(stmt)) threads.clear();
    if (const auto* team = stmt.as<Team>())
      std::erase_if(threads, [&](int64_t one) { return one < team->first || one >= team->first + team->count; });
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner, threads); }});
  }
};

}  // namespace

Launch privatise_fragments(Launch launch, const Context& /*context*/) {
  if (!uses(launch.body, launch.thread)) return launch;
  std::vector<int64_t> threads(launch.threads);
  std::iota(threads.begin(), threads.end(), 0);
  PrivateUses found{launch.thread, Dependence::on_thread(launch)};
  found.visit(launch.body, threads);
  BufferMap arrays;
  Stmts allocations;
  for (const Buffer& buffer : found.contested) {
    if (buffer->scope != Scope::Fragment || buffer->layout || found.tiles.contains(root(buffer))) continue;
    arrays[buffer] = changed(buffer, [](BufferNode& node) { node.scope = Scope::Local; });
    allocations.emplace_back(Allocate{arrays[buffer]}, buffer->where);
  }
  if (!arrays.empty()) launch.body = block({block(allocations), replace_buffers(launch.body, arrays)});
  return launch;
}

}  // namespace tegula
