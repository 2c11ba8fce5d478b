// Hands the loads of pipelined loops to a producer team, which runs ahead of the user's threads. One of its threads
// starts the bulk copies. If a load needs more, as a gather does, the whole team makes it by asynchronous copies.
//
// The control flow is copied twice. The producer keeps the loads and the scalars that they need; the consumers keep
// the rest. Each loaded tile becomes a ring, at least as deep as its loop has stages. The two then loop over the blocks
// of the grid, so that the next block's loads overlap this one's stores.
#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/foreign_calls.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/cost/resources.h"
#include "passes/cost/trips.h"
#include "passes/schedule/choose_schedule.h"
#include "passes/schedule/schedule.h"
#include "passes/schedule/tile_loop.h"
#include "passes/shared/block_order.h"
#include "passes/shared/bulk_copies.h"
#include "passes/shared/in_place_calls.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

/// Tiles that are first and last used by the same statements, and so can share their barriers.
struct Ring {
  size_t first_use, last_use;
  std::vector<TileLoad> loads;
};

/// Unrolling a loop around rings buys nothing. It costs compile time, and registers that the producer does not have.
Stmt rolled(const Stmt& stmt) {
  return stmt.is<For>() && stmt.as<For>()->unroll == 0 ? stmt.with(&For::unroll, 1) : stmt;
}

bool fills_shared_memory(const Stmt& stmt) { return only_loads(stmt) && !stmt.is<Let, Assume, Fill>(); }

/// Whether `threads` threads can make a plain load without waiting, and in not too many instructions.
bool suits_a_team(const Stmt& load, const Facts& facts, int threads) {
  constexpr int64_t kMostCopies = 32;
  const int64_t bytes = asynchronous_bytes(load, facts);
  return load.is<Fill>() || (bytes > 0 && bytes <= kMostCopies * kVectorBytes * threads);
}

/// Calls `visit` on each plain load of `stmt`, with what holds there, and puts what it returns in that load's place.
Stmt map_loads(const Stmt& stmt, const Facts& facts, const std::function<Stmt(const Stmt&, const Facts&)>& visit) {
  if (is_plain_load(stmt)) return visit(stmt, facts);
  return map_children(stmt, facts,
                      [&](const Stmt& inner, const Facts& known) { return map_loads(inner, known, visit); });
}

class Splitter {
 public:
  /// A ring outside any pipelined loop gets `outer_slots`. `gatherers` is the size of the team, if all of it may load.
  Splitter(const Launch& launch, const Context& context, int outer_slots, int gatherers)
      : launch_(launch),
        context_(context),
        outer_slots_(outer_slots),
        gatherers_(gatherers),
        effects_(effects_of(launch.body)),
        liveness_(launch.body),
        on_consumers_(on_consumers_own(launch, launch.body, context)) {}

  Slices slice(const Stmt& stmt, const Facts& facts, int stages) {
    Stmts consumer = statements_of(stmt);
    Stmts producer(consumer.size());
    const Stmts original = consumer;
    std::vector<Ring> rings;
    const auto loads = find_rings(original, liveness_, fills_shared_memory);
    Facts known = facts;
    for (size_t index = 0; index < original.size(); known = known.after(original[index++])) {
      const Stmt& current = original[index];
      may_have_waited_ = may_have_waited_ || any_of(current, waits_for_others);
      const Stmt produced = loads.contains(index) || current.is<Copy>()
                                ? as_produced(current, loads.contains(index), known, stages)
                                : Stmt();
      if (produced) {
        producer[index] = produced;
        TileLoad load = loads.at(index);
        load.first_use = first_to_need(load, original);
        const auto ring = std::ranges::find_if(rings, [&](const Ring& other) {
          return other.first_use == load.first_use && other.last_use == load.last_use;
        });
        (ring == rings.end() ? rings.emplace_back(Ring{load.first_use, load.last_use}) : *ring).loads.push_back(load);
      } else if (current.is<If, For, While>() && !on_consumers_.steers(current)) {
        const int asked = current.is<For>() ? context_.budget.slots(current.as<For>()->stages) : 0;
        const auto inner = [&](const Stmt& part, const Facts& inside) {
          return slice(part, inside, asked ? asked : stages);
        };
        const int64_t outside = std::exchange(trips_, current.is<If>() ? trips_ : trips(current));
        const Slices parts = slice_control(current, known, inner);
        trips_ = outside;
        producer[index] = rolled(parts.producer);
        consumer[index] = parts.producer ? rolled(parts.consumer) : parts.consumer;
      } else if (is_common_scalar_work(current, on_consumers_)) {
        producer[index] = current;
      }
    }
    for (const Ring& ring : rings) build(ring, stages, original, producer, consumer);
    return {block(producer), block(consumer)};
  }

  bool found_pipeline() const { return found_pipeline_; }
  bool gathers() const { return gathers_; }
  bool copies_in_bulk() const { return copies_in_bulk_; }
  const std::vector<EarlyLoad>& pipelined_loads() const { return pipelined_loads_; }
  int64_t outer_bytes() const { return outer_bytes_; }
  Slices cursors() const { return {block(producer_cursors_), block(consumer_cursors_)}; }
  const std::vector<Report::Entry>& entries() const { return entries_; }
  const std::vector<Report::Entry>& obstacles() const { return obstacles_; }

 private:
  /// The first statement before which the load must have landed: one that uses its tile, or may overwrite its source.
  size_t first_to_need(const TileLoad& load, const Stmts& sequence) const {
    const BufferSet sources = effects_of(sequence[load.position]).reads;
    const auto overwrites = [&](const Effects& effects) {
      return std::ranges::any_of(overwritten_inputs(effects, context_),
                                 [&](const Buffer& input) { return sources.contains(input); });
    };
    size_t index = overwrites(effects_) ? load.position + 1 : load.first_use;
    while (index < load.first_use && !overwrites(effects_of(sequence[index]))) ++index;
    return index;
  }

  /// The load as the producer makes it, with its copies not yet bulk ones. Null if it cannot; if that is so in a
  /// pipelined loop, it notes the reason.
  Stmt as_produced(const Stmt& stmt, bool has_own_slot, const Facts& facts, int stages) {
    if (!fills_shared_memory(stmt)) return {};
    const Effects own = effects_of(stmt);
    const Buffer& tile = *own.writes.begin();
    std::string obstacle;
    Stmt produced = map_loads(stmt, facts, [&](const Stmt& load, const Facts& known) {
      const std::string reason = load.is<Copy>() ? bulk_obstacle(*load.as<Copy>(), known, context_) : "it is no copy";
      if (reason.empty()) return load;
      if (stages == 0 || gatherers_ == 0 || !suits_a_team(load, known, gatherers_)) obstacle = reason;
      return as_asynchronous(load);
    });
    if (may_have_waited_) obstacle = "it may follow an atomic load that waits for its data";
    if (on_consumers_.within(stmt)) obstacle = "its offset depends on what the block computes";
    for (const Buffer& read : own.reads) {
      if (read->scope == Scope::Global && effects_.clobbers(read))
        obstacle = text("the kernel writes `{}`", read->name);
    }
    if (!has_own_slot)
      obstacle = text("`{}` is filled in part, changed, stored in bulk, or read in a later iteration", tile->name);
    if (obstacle.empty()) return produced;
    if (stages > 0)
      obstacles_.push_back({stmt.where(), tile->name, "no bulk ring", obstacle, storage_bytes(tile) * trips_});
    return {};
  }

  void build(const Ring& ring, int stages, const Stmts& original, Stmts& producer, Stmts& consumer) {
    const int slots = stages > 0 ? stages : outer_slots_;
    const size_t first = ring.loads.front().position;
    const SourceLocation& where = original[first].where();
    const std::string& name = ring.loads.front().tile->name;
    const auto is_gathered = [&](const TileLoad& one) { return contains<Parallel>(producer[one.position]); };
    const bool gathers = std::ranges::any_of(ring.loads, is_gathered);
    gathers_ = gathers_ || gathers;
    found_pipeline_ = found_pipeline_ || stages > 0;
    // Each warp of a team arrives once it has started its copies, and each thread once its own have landed.
    const int arrivals = gatherers_ == 0 ? 1 : gatherers_ / context_.target.warp_size + (gathers ? gatherers_ : 0);
    const Buffer barriers =
        make_ring_barriers(name, slots, arrivals, launch_.threads / context_.target.warp_size, where);
    const Buffer filling = make_cursor(name + "_filling", slots, producer_cursors_, where);
    const Buffer reading = make_cursor(name + "_reading", slots, consumer_cursors_, where);
    const Buffer freeing = make_cursor(name + "_freeing", slots, consumer_cursors_, where);
    const auto slot_of = [&](const Buffer& cursor) { return slots == 1 ? Expr(0) : load({cursor, {0}}); };

    const Element full{barriers, {slot_of(filling)}};
    std::vector<Buffer> tiles;
    BufferMap ring_of;
    std::vector<std::string> names;
    for (const TileLoad& one : ring.loads) {
      tiles.push_back(make_ring(one.tile, slots));
      ring_of.emplace(one.tile, tiles.back());
      names.push_back(one.tile->name);
      if (stages == 0) outer_bytes_ += storage_bytes(one.tile);
      if (stages > 0) pipelined_loads_.push_back({original[one.position], storage_bytes(one.tile)});
      const Stmt in_bulk = rewrite_each<Copy>(producer[one.position], [&](const Copy& copy, const Stmt& stmt) -> Stmt {
        copies_in_bulk_ = copies_in_bulk_ || stages > 0;
        const bool streams = copy.eviction == Eviction::Normal && is_streamed(launch_, stmt, context_.target);
        return {BulkCopy{copy.from, copy.to, streams ? Eviction::First : copy.eviction, full}, stmt.where()};
      });
      producer[one.position] = in_slot(in_bulk, ring_of, slot_of(filling));
      consumer[one.position] = {};
    }
    for (size_t index = ring.first_use; index <= ring.last_use; ++index) {
      consumer[index] = in_slot(consumer[index], ring_of, slot_of(reading));
    }
    const auto step = [&](RingStep::Kind kind, const Buffer& cursor) {
      return Stmt(RingStep{kind, tiles, barriers, cursor}, where);
    };
    producer[first] = block({step(RingStep::Kind::Acquire, filling), producer[first]});
    if (gatherers_ != 0) {
      Stmt& last = producer[ring.loads.back().position];
      last = block({last,
                    gathers ? Stmt(Arrive{.barrier = full, .after_loads = true}, where) : Stmt(),
                    {Barrier{Barrier::Span::Warp}, where},
                    when(call(Function::Elect, {}), {Arrive{full}, where})});
    }
    consumer[ring.first_use] = block({step(RingStep::Kind::Await, reading), consumer[ring.first_use]});
    consumer[ring.last_use] = block({consumer[ring.last_use], step(RingStep::Kind::Release, freeing)});
    entries_.push_back({where, join(names), text("ring of {}", slots),
                        gathers ? "gathered by the producer team" : "filled by the producer team"});
  }

  const Launch& launch_;
  const Context& context_;
  int outer_slots_;
  int gatherers_;
  bool found_pipeline_ = false;
  bool gathers_ = false;
  bool copies_in_bulk_ = false;
  int64_t outer_bytes_ = 0;
  int64_t trips_ = 1;  ///< Of the innermost loop.
  bool may_have_waited_ = false;
  Effects effects_;
  Liveness liveness_;
  Dependence on_consumers_;
  Stmts producer_cursors_, consumer_cursors_;
  std::vector<EarlyLoad> pipelined_loads_;
  std::vector<Report::Entry> entries_, obstacles_;
};

bool is_scheduled_by_hand(const Stmt& stmt) {
  const Traits traits = traits_of(stmt);
  const bool meets_blocks = traits.collective && traits.waits_for == Peers::OtherBlocks;
  return stmt.is<Team>() || traits.waits_for == Peers::OtherTeams || traits.signals == Peers::OtherTeams ||
         meets_blocks || starts_loads(stmt) || (stmt.is<BulkCopy>() && !is_bulk_store(stmt));
}

/// Whether the tiles that a block loads once, `bytes` in all, should have a second slot for the next block's. That must
/// not cost a processor one of its blocks, nor the warps their room to stage stores.
bool can_load_next_block(const Launch& launch, const Slices& slices, int64_t bytes, const Context& context) {
  const Target& target = context.target;
  const int64_t used =
      total_shared_bytes(block({slices.producer, slices.consumer})) + launch.threads * kStagingBytesForEachThread;
  const bool alone = blocks_in_shared_memory(used, target) < 2 || launch.threads > 2 * target.register_group;
  return bytes > 0 && alone && used + bytes <= target.shared_bytes && !context.budget.is_short_for_rings() &&
         block_count(launch).constant().value_or(INT32_MAX) > target.processors;
}

/// The launch's body, in which each pipelined loop has as many stages as the schedule gives its rings.
Stmt with_slots(const Launch& launch, const Schedule& schedule, const Context& context) {
  if (schedule.extra_slots > 0) {
    context.report.schedule.push_back({launch.where, "stages", text("{} more than asked", schedule.extra_slots),
                                       "shared memory is free, and they hide more of the memory's latency"});
  }
  return rewrite_each<For>(launch.body, [&](const For& loop, const Stmt& stmt) {
    if (loop.stages == 0) return stmt;
    return stmt.with(&For::stages, std::min(loop.stages, schedule.most_stages) + schedule.extra_slots);
  });
}

/// Gives one stage to each innermost loop that is long enough, and that loads a new tile in each round.
Stmt with_loops_pipelined(const Stmt& body) {
  constexpr int64_t kFewestTrips = 4;
  return rewrite_each<For>(body, [&](const For& loop, const Stmt& stmt) {
    if (loop.kind != For::Kind::Serial || loop.unroll != 0 || trips(stmt) < kFewestTrips || only_loads(stmt) ||
        !can_load_ahead(loop))
      return stmt;
    const Stmts parts = statements_of(loop.body);
    const bool loads =
        std::ranges::any_of(parts, [](const Stmt& part) { return is_plain_load(part) && !part.is<Fill>(); });
    return loads && !any_of(loop.body, is_pipelined) ? stmt.with(&For::stages, 1) : stmt;
  });
}

/// The launch under its best schedule. Empty if no load can run ahead, or if none is asked to and none gains by it.
std::optional<Launch> with_schedule(Launch launch, bool is_asked, const Context& context) {
  const Target& target = context.target;
  const int consumers = launch.threads;
  const bool trades = target.register_group != 0 && consumers % target.register_group == 0;
  const int producers = trades ? target.register_group : target.warp_size;
  if (!target.has(CopyInstruction::Bulk) || !context.program.options.allow_teams || consumers % target.warp_size != 0 ||
      consumers + producers > target.max_threads ||
      target.registers_on_entry(consumers + producers) < registers_to_issue(launch.body) ||
      any_of(launch.body, is_scheduled_by_hand) || calls_block_wide_source(launch, context.program) ||
      !launch.cluster.empty() || !any_of(launch.body, is_pipelined)) {
    return std::nullopt;
  }
  // The whole team loads only if some load needs it, and there is also a bulk copy, which a producer makes for free.
  int gatherers = trades && target.has(CopyInstruction::Asynchronous) ? producers : 0;
  std::optional<Splitter> splitter;
  const auto split = [&](int outer_slots) {
    return splitter.emplace(launch, context, outer_slots, gatherers).slice(launch.body, context.facts(launch), 0);
  };
  Slices slices = split(1);
  if (gatherers != 0 && !(splitter->gathers() && splitter->copies_in_bulk())) {
    gatherers = 0;
    slices = split(1);
  }
  auto& schedule = context.report.schedule;
  std::ranges::copy(splitter->obstacles(), std::back_inserter(context.report.skipped));
  if (!splitter->found_pipeline()) return std::nullopt;
  const std::optional<Schedule> best = choose_schedule(
      launch, {producers, splitter->pipelined_loads(), gatherers != 0, splitter->outer_bytes(), is_asked}, context);
  if (!best) return std::nullopt;
  const Schedule& chosen_schedule = *best;
  launch.body = with_slots(launch, chosen_schedule, context);
  if (!chosen_schedule.teams) {
    launch.order = cache_friendly_order(launch, splitter->pipelined_loads(), target);
    return launch;
  }
  if (chosen_schedule.extra_slots > 0) slices = split(1);
  if (chosen_schedule.tile_loop && can_load_next_block(launch, slices, splitter->outer_bytes(), context))
    slices = split(2);

  schedule.insert(schedule.end(), splitter->entries().begin(), splitter->entries().end());
  schedule.push_back({launch.where, "threads", "teams", text("{} consumers and {} producers", consumers, producers)});
  Launch teamed = launch;
  loop_over_blocks(teamed, slices, splitter->pipelined_loads(), chosen_schedule, context);

  const Stmt drain =
      gatherers != 0 ? block({{Commit{Queue::Loads}, launch.where}, {Wait{Queue::Loads}, launch.where}}) : Stmt();
  const Stmt producer = duplicate(block({splitter->cursors().producer, slices.producer, drain}));
  // With only bulk copies, one elected thread is the whole producer. The rest of its team gives up its registers.
  const Expr chosen = gatherers != 0
                          ? boolean(true)
                          : both(equal(launch.warp, consumers / target.warp_size), call(Function::Elect, {}));
  const Stmt consumer =
      block({{Assume{launch.thread < consumers}, launch.where}, splitter->cursors().consumer, slices.consumer});
  teamed.body = block({{Team{consumers, producers, when(chosen, producer), 0, Team::Role::Producer}, launch.where},
                       {Team{0, consumers, consumer, 0, Team::Role::Consumer}, launch.where}});
  teamed.threads += producers;
  return teamed;
}

}  // namespace

Launch form_teams(Launch launch, const Context& context) {
  if (any_of(launch.body, is_pipelined)) return with_schedule(launch, true, context).value_or(launch);
  Launch pipelined = launch;
  pipelined.body = with_loops_pipelined(launch.body);
  const Report before = context.report;
  if (std::optional<Launch> scheduled = with_schedule(pipelined, false, context)) return std::move(*scheduled);
  context.report = before;
  return launch;
}

}  // namespace tegula
