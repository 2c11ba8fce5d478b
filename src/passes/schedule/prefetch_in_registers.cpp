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
#include "passes/cost/resources.h"
#include "passes/schedule/schedule.h"
#include "passes/schedule/tile_loop.h"
#include "passes/shared/default_layout.h"
#include "passes/shared/gemm_layouts.h"

namespace tegula {
namespace {

constexpr int64_t kMostBytesInThread = 256;

/// A load of a shared tile, parted into one of a fragment and a store from that.
struct PartedLoad {
  Buffer tile, held;
  Stmt load, store;
  bool fills_tile;
};

Buffer holder_for(const Stmt& load, const Buffer& tile, DType type, const Shape& shape, const Threads& team) {
  const Stmt loop = load.is<Copy>() ? as_parallel(load) : load;
  return changed(make_buffer(tile->name + "_next", type, Scope::Fragment, shape, load.where()),
                 [&](BufferNode& node) { node.layout = default_layout(*loop.as<Parallel>(), team); });
}

std::optional<PartedLoad> parted_copy(const Stmt& stmt, const Threads& team) {
  const Copy& copy = *stmt.as<Copy>();
  if (copy.layout || bits_of(root(copy.from.buffer)->type) < 8 || volume(copy.from.extents) <= 1) return std::nullopt;
  const Buffer held = holder_for(stmt, copy.to.buffer, copy.from.buffer->type, copy.from.squeezed(), team);
  return PartedLoad{copy.to.buffer, held, stmt.with(&Copy::to, Region::whole(held)),
                    stmt.with(&Copy::from, Region::whole(held)), copy.to.is_whole()};
}

/// For a loop whose iterations each fetch their own element of the tile, from anywhere.
std::optional<PartedLoad> parted_gather(const Stmt& stmt, const Threads& team) {
  const Parallel& loop = *stmt.as<Parallel>();
  Stmts steps = statements_of(loop.body);
  const Store store = *steps.back().as<Store>();
  const Exprs axes(loop.axes.begin(), loop.axes.end());
  const Buffer& tile = store.to.buffer;
  const Shape shape = constant_extents(loop).value();
  if (loop.layout || !same(store.to.indices, axes) || volume(shape) <= 1) return std::nullopt;
  const Buffer held = holder_for(stmt, tile, tile->type, shape, team);
  steps.back() = assign({held, axes}, store.value, stmt.where());
  const auto put = [&](const Exprs& at) { return assign({tile, at}, load({held, at}), stmt.where()); };
  return PartedLoad{tile, held, stmt.with(&Parallel::body, block(steps)), parallel(shape, put, stmt.where()),
                    !tile->base && shape == constant_shape(tile)};
}

/// The most registers that a GEMM of the loop fills with one step of its operands. Those that are not loaded in runs
/// along K count twice, since they are packed anew for the unit.
int64_t operand_registers(const Stmt& loop) {
  int64_t most = 0;
  walk(loop, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    int64_t bytes = 0;
    for (const Role role : {Role::A, Role::B}) {
      if (gemm == nullptr || gemm->unit->opaque || reads_in_place(*gemm, role)) continue;
      const Buffer& source = OperandView(*gemm, role).region.buffer;
      if (source->scope == Scope::Fragment) continue;
      const Digits& slots = operand_of(*gemm->unit, role).registers.value().slot;
      const bool is_repacked = !slots.empty() && slots.front().axis == (role == Role::A ? kRow : kColumn);
      bytes += operand_layout(*gemm, role, gemm->unit->k, 0).slots() * bytes_of(source->type) * (is_repacked ? 2 : 1);
    }
    most = std::max(most, bytes / kRegisterBytes);
  });
  return most;
}

/// What the loads may take of the team's registers, without making it spill.
int64_t spare_bytes(const Stmt& loop, const Site& site, const Launch& launch, const Target& target) {
  const int64_t spare = target.registers_on_entry(launch.threads) - array_registers(loop) - operand_registers(loop) -
                        RegisterBudget::kConsumerScalars;
  return std::min(kMostBytesInThread, spare * kRegisterBytes) * site.team.count;
}

Stmt run_ahead(const Stmt& stmt, const Site& site, const Launch& launch, const Dependence& on_thread,
               const Context& context, std::vector<EarlyLoad>& moved) {
  const For& loop = *stmt.as<For>();
  const SourceLocation& where = stmt.where();
  const Effects effects = effects_of(stmt);
  const Dependence on_loop = changed_by(loop);
  int64_t room = spare_bytes(stmt, site, launch, context.target);
  const auto parted = [&](const Stmt& load) -> std::optional<PartedLoad> {
    const auto may_change = [&](const Buffer& read) { return read->at_address || effects.clobbers(read); };
    if (!is_plain_load(load) || load.is<Fill>() || on_loop.within(load) ||
        std::ranges::any_of(effects_of(load).reads, may_change)) {
      return std::nullopt;
    }
    if (load.is<Copy>()) return parted_copy(load, site.team);
    return on_thread.within(load) ? std::nullopt : parted_gather(load, site.team);
  };

  std::vector<PartedLoad> pending;
  Stmts before, body, after, bindings;
  std::vector<std::string> names;
  const auto all = [&](Stmt PartedLoad::*part) {
    Stmts parts;
    for (const PartedLoad& one : pending) parts.push_back(one.*part);
    return block(parts);
  };
  const auto at = [&](const Expr& iteration) {
    return duplicate(substitute(block({block(bindings), all(&PartedLoad::load)}), {{loop.variable, iteration}}));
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
    return std::ranges::all_of(pending,
                               [&](const PartedLoad& one) { return one.fills_tile && writers[root(one.tile)] == 1; });
  };
  // Loads that stand together are all stored before any is issued again.
  const auto issue = [&] {
    if (pending.empty()) return;
    const Expr zero = integer(0, loop.variable->type);
    if (rotates()) {
      before = {at(zero), all(&PartedLoad::store)};
      body.push_back(ahead(loop.variable + 1));
      after = {duplicate(all(&PartedLoad::store))};
    } else {
      before.push_back(at(zero));
      body.insert(body.end(), {all(&PartedLoad::store), ahead(loop.variable + 1)});
    }
    pending.clear();
  };
  for (const Stmt& current : statements_of(loop.body)) {
    if (const auto parts = parted(current); parts && storage_bytes(parts->held) <= room) {
      room -= storage_bytes(parts->held);
      names.push_back(parts->tile->name);
      moved.push_back({current, storage_bytes(parts->tile)});
      pending.push_back(*parts);
      continue;
    }
    const bool is_binding = current.is<Let>() && !on_loop.within(current);
    if (is_binding) bindings.push_back(current);
    if (!is_binding) issue();
    body.push_back(current);
  }
  issue();
  if (names.empty()) return stmt;
  context.report.schedule.push_back({where, join(names), "one tile ahead", "it waits in registers"});
  return block({when(site.facts.simplify(loop.extent > 0), block(before)),
                stmt.with(&For::body, block({block(body), block(after)}))});
}

}  // namespace

Launch prefetch_in_registers(Launch launch, const Context& context) {
  const Target& target = context.target;
  // With no matrix unit to keep busy, the registers are better spent on the sums.
  if (target.has(CopyInstruction::Asynchronous) || target.global_operands || target.units.empty()) return launch;
  const Dependence on_thread = Dependence::on_thread(launch);
  std::vector<EarlyLoad> moved;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* loop = stmt.as<For>();
    const bool is_pipelined = loop && loop->stages > 1 && loop->extent.constant().value_or(2) > 1;
    return is_pipelined && can_load_ahead(*loop) ? run_ahead(stmt, site, launch, on_thread, context, moved) : stmt;
  });
  launch.order = cache_friendly_order(launch, moved, target);
  return launch;
}

}  // namespace tegula
