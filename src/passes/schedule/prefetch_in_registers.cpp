// Runs the loads of a pipelined loop one iteration ahead, into registers, where the target has no asynchronous copy.
//
//   load(0); store; for k < n: load(min(k + 1, n - 1)); rest(k); store
//
// The last iteration loads its own tile again, which costs far less than a branch around the loads. No load is in
// flight from one iteration to the next: a driver may copy the registers there, and so wait for it.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/schedule/schedule.h"
#include "passes/schedule/tile_loop.h"
#include "passes/shared/default_layout.h"

namespace tegula {
namespace {

constexpr int64_t kMostBytesInThread = 256;

Stmt run_ahead(const Stmt& stmt, const Site& site, Report& report, std::vector<EarlyLoad>& moved) {
  const For& loop = *stmt.as<For>();
  const SourceLocation& where = stmt.where();
  const Effects effects = effects_of(stmt);
  const Dependence on_loop = changed_by(loop);
  int64_t room = kMostBytesInThread * site.team.count;
  const auto can_run_ahead = [&](const Copy& copy, const Stmt& source) {
    const Buffer& tensor = root(copy.from.buffer);
    return tensor->scope == Scope::Global && copy.to.buffer->scope == Scope::Shared && !copy.layout &&
           !tensor->at_address && bits_of(tensor->type) >= 8 && volume(copy.from.extents) > 1 &&
           volume(copy.from.extents) * bytes_of(tensor->type) <= room && !effects.clobbers(tensor) &&
           !on_loop.within(source);
  };

  Stmts before, body, after, bindings, loads, stores;
  std::vector<std::string> names;
  const auto at = [&](const Expr& iteration) {
    return duplicate(substitute(block({block(bindings), block(loads)}), {{loop.variable, iteration}}));
  };
  const auto ahead = [&](const Expr& iteration) { return at(minimum(iteration, loop.extent - 1)); };
  // Tiles that open the body, and that nothing else in it writes, can be stored at the end of the iteration before.
  const auto rotates = [&] {
    const auto is_binding = [&](const Stmt& other) { return other.is<Let>() && !on_loop.within(other); };
    if (!before.empty() || !std::ranges::all_of(body, is_binding)) return false;
    std::map<Buffer, int, BufferOrder> writers;
    for (const Stmt& other : statements_of(loop.body)) {
      for (const Buffer& buffer : effects_of(other).writes) ++writers[buffer];
    }
    return std::ranges::all_of(stores, [&](const Stmt& store) {
      const Region& to = store.as<Copy>()->to;
      return to.is_whole() && writers[root(to.buffer)] == 1;
    });
  };
  // Loads that stand together are all stored before any is issued again.
  const auto issue = [&] {
    if (loads.empty()) return;
    const Expr zero = integer(0, loop.variable->type);
    if (rotates()) {
      before = {at(zero), block(stores)};
      body.push_back(ahead(loop.variable + 1));
      after = {duplicate(block(stores))};
    } else {
      before.push_back(at(zero));
      body.insert(body.end(), {block(stores), ahead(loop.variable + 1)});
    }
    loads.clear();
    stores.clear();
  };
  for (const Stmt& current : statements_of(loop.body)) {
    const auto* copy = current.as<Copy>();
    if (copy && can_run_ahead(*copy, current)) {
      const Buffer& tile = copy->to.buffer;
      const Buffer next = changed(
          make_buffer(tile->name + "_next", copy->from.buffer->type, Scope::Fragment, copy->from.squeezed(), where),
          [&](BufferNode& node) { node.layout = default_layout(*as_parallel(current).as<Parallel>(), site.team); });
      room -= storage_bytes(next);
      names.push_back(tile->name);
      moved.push_back({current, storage_bytes(tile)});
      loads.push_back(current.with(&Copy::to, Region::whole(next)));
      stores.push_back(current.with(&Copy::from, Region::whole(next)));
      continue;
    }
    const bool is_binding = current.is<Let>() && !on_loop.within(current);
    if (is_binding) bindings.push_back(current);
    if (!is_binding) issue();
    body.push_back(current);
  }
  issue();
  if (names.empty()) return stmt;
  report.schedule.push_back({where, join(names), "one tile ahead", "it waits in registers"});
  return block({when(site.facts.simplify(loop.extent > 0), block(before)),
                stmt.with(&For::body, block({block(body), block(after)}))});
}

}  // namespace

Launch prefetch_in_registers(Launch launch, const Context& context) {
  const Target& target = context.target;
  // With no matrix unit to keep busy, the registers are better spent on the sums.
  if (target.has(CopyInstruction::Asynchronous) || target.global_operands || target.units.empty()) return launch;
  std::vector<EarlyLoad> moved;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* loop = stmt.as<For>();
    const bool is_pipelined = loop && loop->stages > 1 && loop->extent.constant().value_or(2) > 1;
    return is_pipelined && can_load_ahead(*loop) ? run_ahead(stmt, site, context.report, moved) : stmt;
  });
  launch.order = cache_friendly_order(launch, moved, target);
  return launch;
}

}  // namespace tegula
