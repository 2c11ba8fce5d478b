// Hands the loads that the bulk copy engine can make to a producer team, which runs ahead of the user's threads.
//
// The control flow is copied twice. The producer keeps the loads and the scalars that they need; the consumers keep
// the rest. Each loaded tile becomes a ring, as deep as its loop has stages. The two then loop over the blocks of the
// grid, so that the next block's loads overlap this one's stores.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/traits.h"
#include "passes/cost/resources.h"
#include "passes/schedule/schedule.h"
#include "passes/schedule/tile_loop.h"
#include "passes/shared/block_order.h"
#include "passes/shared/bulk_copies.h"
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

bool fills_shared_memory(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  return copy && copy->from.buffer->scope == Scope::Global && copy->to.buffer->scope == Scope::Shared;
}

class Splitter {
 public:
  /// A ring outside any pipelined loop gets `outer_slots`.
  Splitter(const Launch& launch, const Context& context, int outer_slots)
      : launch_(launch),
        context_(context),
        outer_slots_(outer_slots),
        effects_(effects_of(launch.body)),
        liveness_(launch.body),
        on_consumers_(launch.body, [this](const Expr& node) { return is_consumers_own(node); }) {}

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
      if (fills_shared_memory(current) && can_produce(current, loads.contains(index), known, stages)) {
        const TileLoad& load = loads.at(index);
        const auto ring = std::ranges::find_if(rings, [&](const Ring& other) {
          return other.first_use == load.first_use && other.last_use == load.last_use;
        });
        (ring == rings.end() ? rings.emplace_back(Ring{load.first_use, load.last_use}) : *ring).loads.push_back(load);
      } else if (current.is<If, For, While>() && !on_consumers_.steers(current)) {
        const int asked = current.is<For>() ? context_.budget.slots(current.as<For>()->stages) : 0;
        const auto inner = [&](const Stmt& part, const Facts& inside) {
          return slice(part, inside, asked ? asked : stages);
        };
        const Slices parts = slice_control(current, known, inner);
        producer[index] = rolled(parts.producer);
        consumer[index] = parts.producer ? rolled(parts.consumer) : parts.consumer;
      } else if (is_shared_scalar_work(current)) {
        producer[index] = current;
      }
    }
    for (const Ring& ring : rings) build(ring, stages, original, producer, consumer);
    return {block(producer), block(consumer)};
  }

  bool found_pipeline() const { return !pipelined_loads_.empty(); }
  const std::vector<Copy>& pipelined_loads() const { return pipelined_loads_; }
  int64_t outer_bytes() const { return outer_bytes_; }
  Slices cursors() const { return {block(producer_cursors_), block(consumer_cursors_)}; }
  const std::vector<Report::Entry>& entries() const { return entries_; }
  const std::vector<Report::Entry>& obstacles() const { return obstacles_; }

 private:
  /// Whether only the consumers know this variable or load.
  bool is_consumers_own(const Expr& node) const {
    if (node->op == Op::Variable) return node.get() == launch_.thread.get();
    const Scope scope = node->buffer->scope;
    return scope == Scope::Global ? effects_.clobbers(node->buffer) : scope != Scope::Local;
  }

  bool is_shared_scalar_work(const Stmt& stmt) const {
    if (const auto* allocate = stmt.as<Allocate>()) return !on_consumers_.of(allocate->buffer);
    if (const auto* store = stmt.as<Store>())
      return store->to.buffer->scope == Scope::Local && !on_consumers_.of(store->to.buffer);
    return stmt.is<Jump>() || (stmt.is<Let, Assume>() && !on_consumers_.within(stmt));
  }

  /// Notes the reason if a load of a pipelined loop cannot go to the producer.
  bool can_produce(const Stmt& stmt, bool has_own_slot, const Facts& facts, int stages) {
    const Copy& copy = *stmt.as<Copy>();
    const std::string& tile = copy.to.buffer->name;
    std::string obstacle = bulk_obstacle(copy, facts, context_);
    if (may_have_waited_) obstacle = "it may follow an atomic load that waits for its data";
    if (effects_.clobbers(copy.from.buffer)) obstacle = text("the kernel writes `{}`", copy.from.buffer->name);
    if (on_consumers_.within(stmt)) obstacle = "its offset depends on what the block computes";
    if (!has_own_slot)
      obstacle = text("`{}` is filled in part, changed, stored in bulk, or read in a later iteration", tile);
    if (!obstacle.empty() && stages > 0) obstacles_.push_back({stmt.where(), tile, "no bulk ring", obstacle});
    return obstacle.empty();
  }

  /// A step's place in a ring, which starts just before the first slot.
  static Buffer make_cursor(const std::string& name, int slots, Stmts& set_up, const SourceLocation& where) {
    Buffer cursor = make_buffer(name, DType::Int32, Scope::Local, {2}, where);
    set_up.insert(
        set_up.end(),
        {{Allocate{cursor}, where}, {Store{{cursor, {0}}, slots - 1}, where}, {Store{{cursor, {1}}, 1}, where}});
    return cursor;
  }

  void build(const Ring& ring, int stages, const Stmts& original, Stmts& producer, Stmts& consumer) {
    const int slots = stages > 0 ? stages : outer_slots_;
    const size_t first = ring.loads.front().position;
    const SourceLocation& where = original[first].where();
    const std::string& name = ring.loads.front().tile->name;
    const Buffer barriers = changed(make_buffer(name + "_barriers", DType::UInt64, Scope::Shared, {2 * slots}, where),
                                    [&](BufferNode& node) {
                                      node.arrivals.assign(slots, 1);
                                      node.arrivals.resize(2 * slots, launch_.threads / context_.target.warp_size);
                                    });
    const Buffer filling = make_cursor(name + "_filling", slots, producer_cursors_, where);
    const Buffer reading = make_cursor(name + "_reading", slots, consumer_cursors_, where);
    const Buffer freeing = make_cursor(name + "_freeing", slots, consumer_cursors_, where);
    const auto slot_of = [&](const Buffer& cursor) { return slots == 1 ? Expr(0) : load({cursor, {0}}); };

    std::vector<Buffer> tiles;
    BufferMap ring_of;
    std::vector<std::string> names;
    for (const TileLoad& one : ring.loads) {
      tiles.push_back(make_ring(one.tile, slots));
      ring_of.emplace(one.tile, tiles.back());
      names.push_back(one.tile->name);
      const Stmt& stmt = original[one.position];
      const Copy& copy = *stmt.as<Copy>();
      if (stages > 0) pipelined_loads_.push_back(copy);
      if (stages == 0) outer_bytes_ += storage_bytes(one.tile);
      const bool streams = copy.eviction == Eviction::Normal && is_streamed(launch_, stmt, context_.target);
      const BulkCopy bulk{copy.from, copy.to, streams ? Eviction::First : copy.eviction,
                          Element{barriers, {slot_of(filling)}}};
      producer[one.position] = in_slot({bulk, stmt.where()}, ring_of, slot_of(filling));
      consumer[one.position] = {};
    }
    for (size_t index = ring.first_use; index <= ring.last_use; ++index) {
      consumer[index] = in_slot(consumer[index], ring_of, slot_of(reading));
    }
    const auto step = [&](RingStep::Kind kind, const Buffer& cursor) {
      return Stmt(RingStep{kind, tiles, barriers, cursor}, where);
    };
    producer[first] = block({step(RingStep::Kind::Acquire, filling), producer[first]});
    consumer[ring.first_use] = block({step(RingStep::Kind::Await, reading), consumer[ring.first_use]});
    consumer[ring.last_use] = block({consumer[ring.last_use], step(RingStep::Kind::Release, freeing)});
    entries_.push_back({where, join(names), text("ring of {}", slots), "filled by the producer team"});
  }

  const Launch& launch_;
  const Context& context_;
  int outer_slots_;
  int64_t outer_bytes_ = 0;
  bool may_have_waited_ = false;
  Effects effects_;
  Liveness liveness_;
  Dependence on_consumers_;
  Stmts producer_cursors_, consumer_cursors_;
  std::vector<Copy> pipelined_loads_;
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

}  // namespace

Launch form_teams(Launch launch, const Context& context) {
  const Target& target = context.target;
  const int consumers = launch.threads;
  const bool trades = target.register_group != 0 && consumers % target.register_group == 0;
  const int producers = trades ? target.register_group : target.warp_size;
  if (!target.has(CopyInstruction::Bulk) || !context.program.options.allow_teams || consumers % target.warp_size != 0 ||
      consumers + producers > target.max_threads ||
      target.registers_on_entry(consumers + producers) < registers_to_issue(launch.body) ||
      any_of(launch.body, is_scheduled_by_hand)) {
    return launch;
  }
  if (!any_of(launch.body, [](const Stmt& stmt) { return stmt.is<For>() && stmt.as<For>()->stages > 0; }))
    return launch;
  std::optional<Splitter> splitter(std::in_place, launch, context, 1);
  Slices slices = splitter->slice(launch.body, context.facts(launch), 0);
  auto& schedule = context.report.schedule;
  std::ranges::copy(splitter->obstacles(), std::back_inserter(context.report.skipped));
  if (!splitter->found_pipeline()) return launch;
  if (can_load_next_block(launch, slices, splitter->outer_bytes(), context)) {
    slices = splitter.emplace(launch, context, 2).slice(launch.body, context.facts(launch), 0);
  }

  schedule.insert(schedule.end(), splitter->entries().begin(), splitter->entries().end());
  schedule.push_back({launch.where, "threads", "teams", text("{} consumers and {} producers", consumers, producers)});
  Launch teamed = launch;
  loop_over_blocks(teamed, slices, splitter->pipelined_loads(), context);

  // One elected thread is the whole producer. The rest of its team is there to give up registers.
  const Stmt producer = duplicate(block({splitter->cursors().producer, slices.producer}));
  const Expr chosen = both(equal(launch.warp, consumers / target.warp_size), call(Function::Elect, {}));
  const Stmt consumer =
      block({{Assume{launch.thread < consumers}, launch.where}, splitter->cursors().consumer, slices.consumer});
  teamed.body = block({{Team{consumers, producers, when(chosen, producer), 0, Team::Role::Producer}, launch.where},
                       {Team{0, consumers, consumer, 0, Team::Role::Consumer}, launch.where}});
  teamed.threads += producers;
  return teamed;
}

}  // namespace tegula
