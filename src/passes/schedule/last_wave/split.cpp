// Splits the sums of a persistent grid's last wave across the blocks that it would leave idle.
//
// The block that owns a tile runs the first steps of its loop. Helpers run the rest from zero, leave their accumulators
// in a workspace and raise a flag; the owner adds them in a fixed order and goes on with the epilogue. All owners run
// the same steps at the same time, as do the helpers of one part, so they still share their loads in the cache.
//
// CUDA starts blocks in no promised order, so an owner could wait for ever for a helper that has no processor. The
// launch is therefore cooperative, which does promise that all of its blocks run at once.
#include "passes/schedule/last_wave/split.h"

#include <algorithm>

#include "ir/loops.h"
#include "passes/cost/resources.h"
#include "passes/schedule/last_wave/costs.h"
#include "passes/schedule/last_wave/exchange.h"
#include "passes/shared/block_order.h"
#include "passes/shared/flags.h"

namespace tegula::last_wave {
namespace {

/// A slice, cut before and after the main loop. Releases of tiles that the loop used stay with it.
struct Cut {
  Stmts head, releases, tail;
  Stmt loop;

  Cut(const Stmt& slice, const Var& step) {
    for (const Stmt& stmt : statements_of(slice)) {
      if (stmt.is<For>() && stmt.as<For>()->variable.get() == step.get()) {
        loop = stmt;
      } else {
        (!loop ? head : tail.empty() && is_step(stmt, RingStep::Kind::Release) ? releases : tail).push_back(stmt);
      }
    }
  }

  /// The slice with `count` steps from `begin`, and with more statements on either side of them.
  Stmt rejoin(const Expr& begin, const Expr& count, int64_t steps, const Stmt& before, const Stmt& after) const {
    For part = *loop.as<For>();
    const Var step = part.variable;
    part.variable = Var("taken");
    part.extent = count;
    part.body = block({{Assume{begin >= 0}, loop.where()},
                       {Let{step, cast(step->type, begin + part.variable)}, loop.where()},
                       {Assume{both(step >= 0, step < steps)}, loop.where()},
                       part.body});
    return block({block(head), before, {part, loop.where()}, block(releases), after, block(tail)});
  }
};

/// Whether a tile that is loaded before the main loop is still in use after it, where a helper has left.
bool ring_spans_exit(const Cut& producer, const Cut& consumer) {
  const BufferSet loaded = buffers_in(block(producer.head));
  return any_of(block(consumer.tail), [&](const Stmt& stmt) {
    return stmt.is<RingStep>() && loaded.contains(stmt.as<RingStep>()->barriers);
  });
}

}  // namespace

std::optional<Deal> split(Launch& launch, Slices& slices, const std::vector<EarlyLoad>& loads, const Var& first,
                          const Var& round, const Context& context) {
  const auto sums = context.program.options.allow_split_sums ? find_sums(launch, context.facts(launch)) : std::nullopt;
  if (!sums) return std::nullopt;
  const Costs costs =
      estimate(*sums, launch, total_shared_bytes(block({slices.producer, slices.consumer})), loads, context.target);
  const Cut producer(slices.producer, sums->loop.variable);
  const Cut consumer(slices.consumer, sums->loop.variable);
  if (costs.most_helpers < 1 || costs.steps < 2 * kShortestPart || !producer.loop ||
      ring_spans_exit(producer, consumer))
    return std::nullopt;

  const SourceLocation& where = consumer.loop.where();
  const Expr count = block_count(launch);
  const Expr grid = maximum(count, minimum(count * (costs.most_helpers + 1), costs.busy_blocks));
  const auto likely = [&](const Expr& tiles, const Expr& launched) {
    return Waves(cast(DType::Int32, tiles), cast(DType::Int32, launched), costs, where).parts;
  };
  // With a dynamic grid, the case that gains most decides.
  if ((count.constant() ? likely(count, minimum(grid, costs.resident_blocks)) : likely(1, costs.busy_blocks)).is(0))
    return std::nullopt;

  const Waves waves(cast(DType::Int32, count), launch.launched, costs, where);
  const Expr owner = first - waves.idle;
  const Expr jobs = maximum(waves.owners * waves.parts - first + waves.idle - 1, 0) / waves.idle;
  const Var helps("helps", DType::Bool);
  const Var job("job");
  const Var parts("awaited");
  const Var begin("begin");
  const Var steps("steps");
  const Expr is_last = round >= waves.whole;
  const Expr owners = maximum(waves.owners, 1);
  const Expr own_steps = costs.steps - waves.parts * waves.length;
  const Stmt each_round =
      block({{Let{helps, both(is_last, owner < 0)}, where},
             {Let{job, first + (round - waves.whole) * waves.idle}, where},
             {Let{parts, select(is_last, waves.parts, 0)}, where},
             {Let{begin, select(helps, own_steps + job / owners * waves.length, 0)}, where},
             {Let{steps, select(helps, waves.length, select(is_last, own_steps, costs.steps))}, where},
             {Assume{steps >= kShortestPart}, where}});

  const int64_t slots = grid.constant() ? std::min<int64_t>(*grid.constant(), costs.busy_blocks) : costs.busy_blocks;
  const auto in_slot = [&](const Expr& number, const std::function<Stmt(const Expr&)>& use) {
    const Var slot("part");
    return block({{Let{slot, number}, where}, {Assume{both(slot >= 0, slot < slots)}, where}, use(slot)});
  };
  const Buffer flags = make_flags(slots);
  launch.workspaces.push_back(flags);
  launch.blocks_wait = true;
  std::vector<Exchange> exchanges;
  Stmts clears;
  int64_t sum_bytes = 0;
  for (const Gemm& gemm : sums->gemms) {
    launch.workspaces.push_back(exchanges.emplace_back(gemm, slots).memory());
    sum_bytes += storage_bytes(gemm.c.buffer);
    if (!sums->start_at_zero.contains(gemm.c.buffer))
      clears.emplace_back(Fill{gemm.c, number(0, gemm.c.buffer->type)}, where);
  }
  const auto in_all = [&](const std::function<Stmt(const Exchange&)>& move) {
    Stmts moves;
    std::ranges::transform(exchanges, std::back_inserter(moves), move);
    return block(moves);
  };

  const Stmt barrier(Barrier{}, where);
  const Stmt leave(Jump{.breaks = false}, where);
  const Stmt hand_over = in_slot(job, [&](const Expr& slot) {
    const Stmt raise = raise_flag({flags, {slot}}, where);
    return block({in_all([&](const Exchange& one) { return one.store(slot, where); }), barrier,
                  when(equal(launch.thread, 0), raise), leave});
  });
  const auto slot_of = [&](const Expr& part) { return part * waves.owners + owner; };
  const auto await = [&](const Expr& slot) {
    return block({await_flag({flags, {slot}}, where), lower_flag({flags, {slot}}, where)});
  };
  // Small parts are read several at a time, since each would otherwise cost the memory's whole latency.
  constexpr int64_t kBytesAtATime = 256;
  const int64_t batch = std::clamp<int64_t>(kBytesAtATime * launch.threads / sum_bytes, 1, costs.most_helpers);
  const auto add_batch = [&](const Expr& number) {
    Stmts adds;
    for (int64_t member = 0; member < batch; ++member) {
      const Expr part = number * batch + member;
      adds.push_back(in_slot(slot_of(member == 0 ? part : minimum(part, parts - 1)), [&](const Expr& slot) {
        return in_all(
            [&](const Exchange& one) { return one.add(slot, member == 0 ? boolean(true) : part < parts, where); });
      }));
    }
    return block(adds);
  };
  const Stmt collect = block({when(launch.thread < parts, in_slot(slot_of(launch.thread), await)), barrier,
                              repeat("batch", (parts + (batch - 1)) / batch, add_batch, 1)});

  slices.producer = producer.rejoin(begin, steps, costs.steps, {}, producer.tail.empty() ? Stmt() : when(helps, leave));
  slices.consumer = consumer.rejoin(begin, steps, costs.steps, when(helps, block(clears)),
                                    block({when(helps, hand_over), when(parts > 0, collect)}));
  context.report.schedule.push_back({where, "last wave", "split", "idle blocks take over steps of the loop"});
  return Deal{grid, block(waves.bindings), waves.whole + select(owner >= 0, 1, jobs), each_round,
              select(is_last, waves.whole * launch.launched + select(helps, job % owners, owner),
                     round * launch.launched + first)};
}

}  // namespace tegula::last_wave
