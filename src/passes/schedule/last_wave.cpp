// Splits the sums of a persistent grid's last wave across the blocks that it would leave idle.
//
// The block that owns a tile runs the first steps of its loop. Helpers run the rest from zero, leave their accumulators
// in a workspace and raise a flag; the owner adds them in a fixed order and goes on with the epilogue. All owners run
// the same steps at the same time, as do the helpers of one part, so they still share their loads in the cache.
//
// Helpers have the lowest block indices and never wait, so an owner waits only for blocks that started before it.
#include "passes/schedule/last_wave.h"

#include <algorithm>
#include <cmath>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/lower/block_order.h"
#include "passes/schedule/budget.h"

namespace tegula {
namespace {

// A processor's rates and delays, in its cycles.
constexpr int64_t kProductBytesPerCycle = 4096;  ///< Multiply-adds, times the bytes of an operand.
constexpr int64_t kLoadedBytesPerCycle = 48;
constexpr int64_t kOperationsPerCycle = 128;
constexpr int64_t kOperationsInAnIteration = 5;  ///< Of a parallel loop, such as one that unpacks weights.
constexpr int64_t kBusyThreads = 512;            ///< With fewer, arithmetic waits for its own results.
constexpr int64_t kExchangedBytesPerCycle = 40;
constexpr int64_t kExchangeCycles = 600;
constexpr int64_t kSignalCycles = 1500;
/// One thread of the owner waits for each.
constexpr int64_t kMostHelpers = 31;
/// Long enough for the boxes that `defer_stores` sends, one after each step, which saves it a copy of their code.
constexpr int64_t kShortestPart = 4;
/// A split must save one part in this many of the launch's time.
constexpr int64_t kLeastGainInverse = 40;

/// What a raised flag holds. Its owner lowers it again, and no other 64 bits in a fresh workspace are likelier to equal
/// it than two hashes are to collide, so flags need no clearing before a launch.
constexpr int64_t kRaised = 0x5be0'9d47'c3a1'68f3;

/// The loop that is split, and the fragments that it adds to.
struct Sums {
  For loop;
  int64_t steps;
  std::vector<Gemm> gemms;  ///< One for each fragment.
  BufferSet start_at_zero;
};

bool is_main_loop(const Stmt& stmt) { return stmt.is<For>() && stmt.as<For>()->stages > 0 && contains<Gemm>(stmt); }

/// A GEMM of `loop` that adds to `buffer`, if after the first step nothing else happens to that there.
std::optional<Gemm> only_added_to(const Buffer& buffer, const For& loop) {
  const Facts later = Facts().assuming(loop.variable > 0);
  std::optional<Gemm> found;
  const bool has_other_use = any_of(loop.body, [&](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    if (gemm && gemm->c.buffer == buffer && gemm->c.is_whole() && later.prove(negation(gemm->clear))) {
      found = *gemm;
      return gemm->user_waits || gemm->unit->opaque || root(gemm->a.buffer) == buffer || root(gemm->b.buffer) == buffer;
    }
    return std::ranges::any_of(own_accesses(stmt), [&](const Access& access) { return root(access.buffer) == buffer; });
  });
  return has_other_use || buffer->scope != Scope::Fragment ? std::nullopt : found;
}

/// Empty unless any block could run any of the main loop's steps, and what comes before it, with no other effect.
std::optional<Sums> find_sums(const Launch& launch, const Facts& facts) {
  const Stmts body = statements_of(launch.body);
  const auto main = std::ranges::find_if(body, is_main_loop);
  if (main == body.end() || std::ranges::count_if(body, is_main_loop) > 1) return std::nullopt;
  const For& loop = *main->as<For>();
  const Stmt repeated = block(Stmts(body.begin(), main + 1));
  const auto steps = facts.simplify(loop.extent).constant();
  const auto is_global = [](const Buffer& buffer) { return buffer->scope == Scope::Global; };
  if (!steps || contains<Print, Assert>(repeated) || jumps_out(loop.body) ||
      std::ranges::any_of(effects_of(repeated).writes, is_global)) {
    return std::nullopt;
  }

  Sums sums{loop, *steps};
  for (const Buffer& written : effects_of(loop.body).writes) {
    const auto allocates = [&](const Stmt& stmt) {
      return stmt.is<Allocate>() && stmt.as<Allocate>()->buffer == written;
    };
    if (const auto gemm = only_added_to(written, loop)) {
      sums.gemms.push_back(*gemm);
    } else if (!any_of(loop.body, allocates) &&
               (reads_old_contents(loop.body, written) || Liveness(launch.body).is_live_after(*main, written))) {
      return std::nullopt;
    }
  }
  for (auto stmt = body.begin(); stmt != main; ++stmt) {
    for (const Buffer& written : effects_of(*stmt).writes) sums.start_at_zero.erase(written);
    if (const Buffer cleared = cleared_by(*stmt)) sums.start_at_zero.insert(cleared);
  }
  return sums.gemms.empty() ? std::nullopt : std::optional(sums);
}

/// Times are in steps of the loop.
struct Costs {
  int64_t steps;
  int64_t exchange;  ///< Of writing one part's sums, or of adding them.
  int64_t signal;
  int64_t most_helpers;  ///< Of one tile: another would cost its owner more than it saves.
  int64_t busy_blocks;   ///< Enough to keep the device busy.
  int64_t resident_blocks;
};

Costs estimate(const Sums& sums, const Launch& launch, int64_t shared_bytes, const std::vector<Copy>& loads,
               const Target& target) {
  int64_t multiplied = 0;
  int64_t operations = 0;
  int64_t loaded = 0;
  int64_t exchanged = 0;
  walk(sums.loop.body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>())
      multiplied += gemm->m() * gemm->n() * gemm->k() * bytes_of(gemm->a.buffer->type);
    const auto extents = stmt.is<Parallel>() ? constant_extents(*stmt.as<Parallel>()) : std::nullopt;
    if (extents) operations += volume(*extents) * kOperationsInAnIteration;
  });
  for (const Copy& copy : loads) loaded += storage_bytes(copy.to.buffer);
  for (const Gemm& gemm : sums.gemms) exchanged += storage_bytes(gemm.c.buffer);
  const int64_t engines = std::max({int64_t{1}, multiplied / kProductBytesPerCycle, loaded / kLoadedBytesPerCycle});
  const int64_t arithmetic = operations / kOperationsPerCycle;
  const int64_t step = std::max(engines, arithmetic);
  const int64_t exchange = ceil_divide(exchanged / kExchangedBytesPerCycle + kExchangeCycles, step);
  const int64_t fitting = std::max<int64_t>(target.shared_bytes / (shared_bytes + target.reserved_shared_bytes), 1);
  const int64_t useful = arithmetic > engines ? std::clamp<int64_t>(kBusyThreads / launch.threads, 1, fitting) : 1;
  return {.steps = sums.steps,
          .exchange = exchange,
          .signal = ceil_divide(kSignalCycles, step),
          .most_helpers = std::min<int64_t>(std::lround(std::sqrt(sums.steps / exchange)) - 1, kMostHelpers),
          .busy_blocks = useful * target.processors,
          .resident_blocks = fitting * target.processors};
}

/// The division of the work, as a block computes it. Its members are constants if its arguments are.
struct Waves {
  Stmts bindings;
  Expr whole;   ///< Waves in which every block has a tile of its own.
  Expr owners;  ///< Blocks that have one in the wave after those.
  Expr idle;
  Expr parts;   ///< Of each such tile's loop that helpers run; 0 if it is not split.
  Expr length;  ///< The steps in such a part.

  Waves(const Expr& tiles, const Expr& launched, const Costs& costs, const SourceLocation& where) {
    const auto bind = [&](const char* name, const Expr& value) -> Expr {
      if (value.constant()) return value;
      bindings.emplace_back(Let{Var(name), value}, where);
      return bindings.back().as<Let>()->variable;
    };
    whole = bind("whole_waves", tiles / launched);
    owners = bind("owners", tiles - whole * launched);
    idle = bind("idle", maximum(launched - owners, 1));
    const Expr wanted = bind("helpers", minimum(maximum(idle / maximum(owners, 1), 1), costs.most_helpers));
    const Expr turns = bind("turns", (owners * wanted + idle - 1) / idle);
    // A helper's last part is in memory just as the owner ends its own steps.
    length = bind("part_steps", (costs.steps - turns * costs.exchange - costs.signal) / maximum(wanted + turns, 1));
    const Expr saved = wanted * (length - costs.exchange);
    // Where there are more blocks than that, one that is idle leaves its time to the others.
    const Expr pays = both(launched <= costs.busy_blocks, saved > (whole + 1) * costs.steps / kLeastGainInverse);
    parts = bind("parts", select(both(owners > 0, both(length >= kShortestPart, pays)), wanted, 0));
  }
};

/// A workspace with a slot for each part, in which the elements that one instruction gives a warp lie together.
class Exchange {
 public:
  Exchange(const Gemm& gemm, int64_t slots) : sums_(gemm.c), digits_(gemm.unit->c.slot) {
    const MatrixUnit& unit = *gemm.unit;
    digits_.insert(digits_.begin() + (digits_.empty() ? 0 : 1), unit.c.thread.begin(), unit.c.thread.end());
    if (span_of(digits_) != int64_t{unit.m} * unit.n) digits_.clear();
    const int64_t rows = digits_.empty() ? 1 : unit.m;
    const int64_t columns = digits_.empty() ? 1 : unit.n;
    digits_.push_back({ceil_divide(gemm.n(), columns), 1, columns});
    digits_.push_back({ceil_divide(gemm.m(), rows), 0, rows});
    memory_ = workspace(sums_.buffer->name + "_parts", sums_.buffer->type, {slots, span_of(digits_)});
  }

  static Buffer workspace(const std::string& name, DType type, const Shape& shape) {
    return changed(make_buffer(name, type, Scope::Global, shape), [&](BufferNode& node) {
      node.alignment = kVectorBytes;
      node.small = volume(shape) <= INT32_MAX;
    });
  }

  const Buffer& memory() const { return memory_; }

  /// Stores the sums in a slot, or adds those in the slot to them.
  Stmt move(const Expr& slot, bool adds, const SourceLocation& where) const {
    const auto each = [&](const Exprs& at) {
      Expr offset = 0;
      int64_t weight = 1;
      for (const Digit& digit : digits_) {
        offset = offset + at[digit.axis] / digit.stride % digit.extent * weight;
        weight *= digit.extent;
      }
      const Element own = sums_.at(at[0], at[1]);
      const Element stored{memory_, {slot, offset}};
      return adds ? assign(own, load(own) + load(stored), where) : assign(stored, load(own), where);
    };
    return parallel({sums_.extents.end()[-2], sums_.extents.back()}, each, where);
  }

 private:
  Region sums_;
  Digits digits_;
  Buffer memory_;
};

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
    part.body = block({{Let{step, cast(step->type, begin + part.variable)}, loop.where()},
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

Stmt await_and_lower(const Element& flag, const SourceLocation& where) {
  const Var seen("seen", DType::Int64);
  const Stmt poll = block({{Atomic{Atomic::Kind::Load, flag, {}, seen, MemoryOrder::Acquire}, where},
                           when(equal(seen, kRaised), {Jump{}, where})});
  return block(
      {{While{boolean(true), poll}, where}, {Atomic{Atomic::Kind::Store, flag, integer(0, DType::Int64)}, where}});
}

}  // namespace

std::optional<Deal> split_last_wave(Launch& launch, Slices& slices, const std::vector<Copy>& loads, const Var& first,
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
  const Buffer flags = Exchange::workspace("flags", DType::Int64, {slots});
  launch.workspaces.push_back(flags);
  std::vector<Exchange> exchanges;
  Stmts clears;
  for (const Gemm& gemm : sums->gemms) {
    launch.workspaces.push_back(exchanges.emplace_back(gemm, slots).memory());
    if (!sums->start_at_zero.contains(gemm.c.buffer))
      clears.emplace_back(Fill{gemm.c, number(0, gemm.c.buffer->type)}, where);
  }
  const auto move_all = [&](const Expr& slot, bool adds) {
    Stmts moves;
    for (const Exchange& exchange : exchanges) moves.push_back(exchange.move(slot, adds, where));
    return block(moves);
  };

  const Stmt barrier(Barrier{}, where);
  const Stmt leave(Jump{.breaks = false}, where);
  const Stmt hand_over = in_slot(job, [&](const Expr& slot) {
    const Atomic raise{Atomic::Kind::Store, {flags, {slot}}, kRaised, {}, MemoryOrder::Release};
    return block({move_all(slot, false), barrier, when(equal(launch.thread, 0), {raise, where}), leave});
  });
  const auto slot_of = [&](const Expr& part) { return part * waves.owners + owner; };
  const auto await = [&](const Expr& slot) { return await_and_lower({flags, {slot}}, where); };
  const auto add = [&](const Expr& part) {
    return in_slot(slot_of(part), [&](const Expr& slot) { return move_all(slot, true); });
  };
  const Stmt collect = block(
      {when(launch.thread < parts, in_slot(slot_of(launch.thread), await)), barrier, repeat("part", parts, add, 1)});

  slices.producer = producer.rejoin(begin, steps, costs.steps, {}, producer.tail.empty() ? Stmt() : when(helps, leave));
  slices.consumer = consumer.rejoin(begin, steps, costs.steps, when(helps, block(clears)),
                                    block({when(helps, hand_over), when(parts > 0, collect)}));
  context.report.schedule.push_back({where, "last wave", "split", "idle blocks take over steps of the loop"});
  return Deal{grid, block(waves.bindings), waves.whole + select(owner >= 0, 1, jobs), each_round,
              select(is_last, waves.whole * launch.launched + select(helps, job % owners, owner),
                     round * launch.launched + first)};
}

}  // namespace tegula
