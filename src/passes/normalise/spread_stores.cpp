// Shares out a serial loop that every thread would run alike, only to store each round's value to an element of its
// own.
//
//   for i in 256: if top + i < n: Y[top + i] = tile[i]   =>   parallel i in 256: ...
//
// Runs before `normalise_loops`, which would leave such a store to one thread, or to all of them again and again.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/slices.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// Whether the body has one effect, a store to memory that it does not read, and to another element in each round.
bool only_stores_apart(const For& loop) {
  if (any_of(loop.body, [](const Stmt& stmt) { return !stmt.is<Block, If, Let, Store>(); })) return false;
  Substitution named;
  std::vector<Element> stored;
  walk(loop.body, [&](const Stmt& stmt) {
    if (const auto* let = stmt.as<Let>()) named.emplace_back(let->variable, substitute(let->value, named));
    if (const auto* store = stmt.as<Store>()) stored.push_back(store->to);
  });
  if (stored.size() != 1) return false;
  const Buffer& to = root(stored.front().buffer);
  const Effects effects = effects_of(loop.body);
  const auto hinders = [&](const Buffer& read) {
    return read->scope == Scope::Fragment || effects.clobbers_in_place(read);
  };
  const Exprs indices = substitute(stored.front().indices, named);
  // The strides of a tensor at an address may give two elements one place.
  return (to->scope == Scope::Shared || (to->scope == Scope::Global && !to->at_address)) && bits_of(to->type) >= 8 &&
         std::ranges::none_of(effects.reads, hinders) &&
         moves_on({stored.front().buffer, indices, Shape(indices.size(), 1)}, loop);
}

}  // namespace

Launch spread_stores(Launch launch, const Context& context) {
  const auto is_candidate = [&](const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    return loop && loop->kind == For::Kind::Serial && loop->extent.constant() >= context.target.warp_size &&
           only_stores_apart(*loop);
  };
  // Threads that order themselves by hand may count on having stored each element themselves.
  if (!any_of(launch.body, is_candidate) || names_threads(launch)) return launch;
  const Dependence on_thread = Dependence::on_thread(launch);
  const std::function<Stmt(const Stmt&)> visit = [&](const Stmt& stmt) -> Stmt {
    if (stmt.is<Parallel>() || on_thread.steers(stmt)) return stmt;
    if (!is_candidate(stmt) || on_thread.within(stmt)) return map_fields(stmt, {.stmt = visit});
    const For& loop = *stmt.as<For>();
    return {Parallel{.axes = {loop.variable}, .extents = {loop.extent}, .body = loop.body}, stmt.where()};
  };
  launch.body = visit(launch.body);
  return launch;
}

}  // namespace tegula
