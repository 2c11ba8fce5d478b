// Takes the program to thread level: loops over slots, instructions for GEMMs and bulk copies, phase barriers for
// rings, a hardware barrier for each team, and an array of registers for each fragment.
#include <algorithm>
#include <bit>

#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/lower/barrier_numbers.h"
#include "passes/lower/lower.h"
#include "passes/lower/lowering.h"
#include "passes/lower/vectorise.h"
#include "passes/shared/bulk_copies.h"
#include "passes/shared/opaque_tiles.h"
#include "passes/shared/rings.h"
#include "passes/shared/row_loops.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

/// Registers can only be indexed by constants, so loops up to this long are unrolled if they index any.
constexpr int64_t kLongestOverRegisters = 256;

/// Each warp arrives once, in every block whose producer fills the slot.
Stmt free_slot(const Element& free, const SourceLocation& where, const Lowering& lowering) {
  const Launch& launch = lowering.launch;
  const int blocks = free.buffer->arrivals.back() / (lowering.site.team.count / lowering.context.target.warp_size);
  if (launch.cluster.empty() || blocks == 1) return when(call(Function::Elect, {}), {Arrive{free}, where});
  return when(launch.lane < blocks, {Arrive{.barrier = free, .block = launch.lane}, where});
}

Stmt lower_ring_step(const RingStep& step, const SourceLocation& where, const Lowering& lowering) {
  const int64_t slots = step.tiles.front()->shape[0]->integer;
  const Element slot{step.cursor, {0}};
  const Element parity{step.cursor, {1}};
  const Expr wraps = slots == 1 ? boolean(true) : equal(load(slot), slots - 1);
  const Stmt advance = block({assign(parity, load(parity) ^ cast(DType::Int32, wraps), where),
                              assign(slot, select(wraps, 0, load(slot) + 1), where)});
  const Element full{step.barriers, {load(slot)}};
  const Element free{step.barriers, {load(slot) + slots}};
  switch (step.kind) {
    case RingStep::Kind::Acquire: {
      int64_t bytes = 0;
      for (const Buffer& tile : step.tiles) bytes += storage_bytes(tile) / slots;
      const bool by_products = step.tiles.front()->scope == Scope::Tensor;
      const Stmt announce = by_products || is_filled_by_team(step.barriers) ? Stmt() : Stmt(Arrive{full, bytes}, where);
      return block({advance, {AwaitPhase{free, load(parity) ^ 1}, where}, announce});
    }
    case RingStep::Kind::Await: return block({advance, {AwaitPhase{full, load(parity)}, where}});
    case RingStep::Kind::Release:
      if (step.after_products)
        return block({advance, by_issuing_thread({Arrive{.barrier = free, .after_products = true}, where}, lowering)});
      return block({advance, {Barrier{Barrier::Span::Warp}, where}, free_slot(free, where, lowering)});
  }
  return {};
}

Stmt lower_bulk_copy(const Stmt& stmt, const Lowering& lowering) {
  const BulkCopy& copy = *stmt.as<BulkCopy>();
  const SourceLocation& where = stmt.where();
  const Target& target = lowering.context.target;
  const Expr rank = lowering.launch.rank();
  if (const Stmt half =
          copy.receivers != 0 && copy.to.buffer->in_ring ? half_of_moves(copy, rank, target, where) : Stmt())
    return half;
  Stmt moves = bulk_moves(copy, target, where);
  if (copy.receivers != 0) moves = when(equal(rank, std::countr_zero<unsigned>(copy.receivers)), moves);
  // A producer that is one thread has announced the bytes of the whole slot.
  if (copy.to.buffer->in_ring && !is_filled_by_team(copy.barrier.value().buffer)) return moves;
  const int64_t bytes = volume(copy.to.extents) * bytes_of(copy.to.buffer->type);
  const Threads& team = lowering.site.team;
  const Expr leads = team.are_whole(target.warp_size)
                         ? both(equal(lowering.launch.warp, team.first / target.warp_size), call(Function::Elect, {}))
                         : equal(lowering.launch.thread, team.first);
  if (copy.is_expected) return when(leads, moves);
  if (copy.paired) {
    const Stmt announce(Arrive{copy.barrier.value(), 2 * bytes, false}, where);
    return when(leads, block({when(equal(rank % 2, 0), announce), moves}));
  }
  return when(leads, copy.barrier ? block({{Arrive{*copy.barrier, bytes, false}, where}, moves})
                                  : block({moves, {Commit{Queue::Stores}, where}}));
}

/// An arrival that follows asynchronous copies has no wait behind which a fence could stand. Those copies need none,
/// but plain stores that stand in for them do.
Stmt with_fence_if_plain(const Stmt& copies) {
  const auto stores_plainly = [](const Stmt& stmt) {
    const auto is_shared_write = [](const Access& access) {
      return access.kind == Access::Kind::Write && access.buffer->scope == Scope::Shared;
    };
    return !starts_loads(stmt) && std::ranges::any_of(own_accesses(stmt), is_shared_write);
  };
  return any_of(copies, stores_plainly) ? block({copies, {Fence{Fence::Kind::AsyncProxy}, copies.where()}}) : copies;
}

bool orders_products(const Stmt& stmt) {
  const Traits traits = traits_of(stmt);
  return traits.queue == Queue::Matrix && traits.step >= Traits::Step::Commits;
}

/// A commit with nothing to commit is an empty product, for which part of a group would wait for the rest for ever.
Stmt in_whole_groups(const Stmt& stmt, const Lowering& lowering) {
  const auto& units = lowering.context.target.units;
  const auto unit = std::ranges::find(units, true, &MatrixUnit::asynchronous);
  const Threads& team = lowering.site.team;
  if (unit == units.end() || team.count % (*unit)->threads == 0) return stmt;
  return when(lowering.thread_from(team.first) / (*unit)->threads < team.count / (*unit)->threads, stmt);
}

/// Lists a loop in the report if all it does is copy between scopes.
void report_copy(const Stmt& stmt, const std::vector<std::string>& methods, Report& report) {
  const Parallel& loop = *stmt.as<Parallel>();
  const auto* store = loop.body.as<Store>();
  if (!store) return;
  const Expr& value = store->value->op == Op::Cast ? store->value->operands[0] : store->value;
  if (value->op != Op::Load || (value->buffer->scope == Scope::Fragment && store->to.buffer->scope == Scope::Fragment))
    return;
  report.copies.push_back({stmt.where(), text("{} -> {}", value->buffer->name, store->to.buffer->name),
                           methods.empty() ? "scalar" : join(methods), "",
                           volume(loop.layout.value().shape()) * bytes_of(store->to.buffer->type)});
}

bool indexes_registers(const For& loop) {
  bool found = false;
  rewrite_elements(loop.body, [&](const Element& element) {
    const auto varies = [&](const Expr& index) { return uses(index, loop.variable); };
    found = found || (element.buffer->scope == Scope::Local && std::ranges::any_of(element.indices, varies));
    return element;
  });
  return found;
}

/// A serial loop along rows in memory, with vectors for its accesses. Null if none gains by that.
Stmt with_vectors(const For& loop, const Facts& facts, const Target& target) {
  const int64_t extent = loop.extent->integer;
  const bool must_unroll = loop.unroll == For::kUnrollFully || indexes_registers(loop);
  if (must_unroll && extent > kLongestOverRegisters) return {};
  std::vector<std::string> methods;
  const Stmt wide = vectorise(
      {.variable = loop.variable, .extent = extent, .body = loop.body, .run = extent, .must_unroll = must_unroll},
      facts, target, methods);
  return methods.empty() ? Stmt() : wide;
}

Stmt lower_serial_loop(const Stmt& stmt, const Facts& facts, const Target& target) {
  const For& loop = *stmt.as<For>();
  const int64_t extent = loop.extent.constant().value_or(0);
  if (extent < 1 || extent > kLongestOverRegisters || loop.unroll == For::kUnrollFully) return stmt;
  if (loop.kind == For::Kind::Vectorized && !contains<Jump>(loop.body) && loop.variable->type == DType::Int32) {
    std::vector<std::string> methods;
    return vectorise({.variable = loop.variable,
                      .extent = extent,
                      .body = loop.body,
                      .run = extent,
                      .must_unroll = true,
                      .asynchronous = loop.asynchronous && target.has(CopyInstruction::Asynchronous)},
                     facts, target, methods);
  }
  return indexes_registers(loop) ? stmt.with(&For::unroll, For::kUnrollFully) : stmt;
}

Stmt with_registers(const Stmt& body, const SourceLocation& where) {
  Stmts allocations;
  BufferMap registers;
  for (const Buffer& buffer : buffers_in(body)) {
    if (buffer->scope != Scope::Fragment) continue;
    registers[buffer] = buffer->tiles ? as_warp_array(buffer)
                                      : make_buffer(buffer->name, buffer->type, Scope::Local,
                                                    {buffer->layout.value().slots()}, buffer->where);
    allocations.emplace_back(Allocate{registers[buffer]}, where);
  }
  return block({block(allocations), replace_buffers(body, registers)});
}

}  // namespace

Launch lower_tiles(Launch launch, const Context& context) {
  BarrierNumbers barriers;
  const Liveness liveness(launch.body);
  const Dependence on_lane = Dependence::on_lane(launch, context.target.warp_size);
  EarlyReads early_reads(launch, context.target);
  const bool needs_fences = context.target.has(CopyInstruction::Bulk) && any_of(launch.body, [](const Stmt& stmt) {
                              return stmt.is<Arrive>() && stmt.as<Arrive>()->after_loads;
                            });
  std::set<const ExprNode*> along_rows;
  walk(launch.body, [&](const Stmt& stmt) {
    if (runs_along_rows(stmt)) along_rows.insert(stmt.as<For>()->variable.get());
  });
  const Stmt lowered = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const Lowering lowering{launch, context, site, liveness, early_reads, on_lane};
    if (stmt.is<Parallel>()) {
      std::vector<std::string> methods;
      Stmt loop = lower_loop(stmt, lowering, methods);
      report_copy(stmt, methods, context.report);
      return starts_loads(stmt) && needs_fences ? with_fence_if_plain(loop) : loop;
    }
    if (is_tensor_gemm(stmt)) return lower_tensor_gemm(stmt, lowering);
    if (stmt.is<TensorCopy>()) return lower_tensor_copy(stmt, lowering);
    if (stmt.is<TensorSpread>()) return lower_tensor_spread(stmt, lowering);
    if (stmt.is<Arrive>() && stmt.as<Arrive>()->after_products) return by_issuing_thread(stmt, lowering);
    if (stmt.is<Gemm>()) return lower_gemm(stmt, lowering);
    if (stmt.is<BulkCopy>()) return lower_bulk_copy(stmt, lowering);
    if (stmt.is<Barrier>()) return barriers.number(stmt, lowering);
    if (const auto* arrival = stmt.as<Arrive>(); arrival && arrival->bytes != 0 && !context.target.counts_bytes) {
      throw UnsupportedError(stmt.where(), "the barriers of {} cannot count bytes", context.target.name)
          .hint("use T.tma_copy, and then T.barrier_arrive");
    }
    if (orders_products(stmt)) return in_whole_groups(lower_fragment_uses(stmt, site), lowering);
    if (stmt.is<RingStep>()) return lower_ring_step(*stmt.as<RingStep>(), stmt.where(), lowering);
    if (const auto* team = stmt.as<Team>()) {
      const Stmt range(Assume{context.belongs(launch, {team->first, team->count})}, stmt.where());
      return stmt.with(&Team::body, block({range, team->body}));
    }
    if (stmt.is<Block>()) return early_reads.before_products(stmt);
    if (stmt.is<For>()) return early_reads.out_of_loop(stmt);
    return lower_fragment_uses(stmt, site);
  });
  // A statement that scheduling has repeated is listed once.
  std::set<std::string> listed;
  std::erase_if(context.report.copies, [&](const Report::Entry& entry) {
    return !listed.insert(join({entry.where.full(), entry.subject, entry.choice})).second;
  });
  launch.body = with_registers(lowered, launch.where);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (!stmt.is<For>()) return stmt;
    if (along_rows.contains(stmt.as<For>()->variable.get())) {
      if (Stmt wide = with_vectors(*stmt.as<For>(), site.facts, context.target)) return wide;
    }
    const Stmt loop = lower_serial_loop(stmt, site.facts, context.target);
    return starts_loads(stmt) && needs_fences ? with_fence_if_plain(loop) : loop;
  });
  launch.body = limit_unrolling(launch.body, context.target);
  return launch;
}

}  // namespace tegula
