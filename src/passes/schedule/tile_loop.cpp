#include "passes/schedule/tile_loop.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/schedule/last_wave/split.h"
#include "passes/schedule/share_loads.h"
#include "passes/shared/block_order.h"

namespace tegula {
namespace {

/// Whether the kernel deals out tiles by itself: a block's index decides how often, or if, it runs a pipelined loop
/// inside another loop.
bool has_own_tile_loop(const Launch& launch) {
  const auto on_block = Dependence::on_variables(launch.body, launch.blocks);
  const auto decides = [&](const Stmt& stmt) {
    return on_block.steers(stmt) && !is_pipelined(stmt) && any_of(stmt, is_pipelined);
  };
  return any_of(launch.body, [&](const Stmt& stmt) { return stmt.is<For, While>() && any_of(stmt, decides); });
}

/// Whether a branch only leaves the last blocks of the grid idle, as where data says how many tiles there are.
bool ends_the_grid(const Stmt& stmt, const Launch& launch) {
  const auto* branch = stmt.as<If>();
  if (!branch || branch->otherwise || branch->condition->op != Op::Less) return false;
  const Exprs& sides = branch->condition->operands;
  return same(sides[0], launch.blocks.back()) && !Dependence::on_variables(launch.body, launch.blocks).of(sides[1]);
}

/// The block axes whose index decides how many tiles a block loads; empty if data decides that.
std::optional<std::vector<size_t>> uneven_axes(const Launch& launch) {
  const auto steers_loads = [&](const Dependence& dependence) {
    return any_of(launch.body, [&](const Stmt& stmt) {
      return dependence.steers(stmt) && !ends_the_grid(stmt, launch) &&
             (contains<Copy, BulkCopy>(stmt) || any_of(stmt, is_plain_load));
    });
  };
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < launch.blocks.size(); ++axis) {
    if (steers_loads(Dependence::on_variables(launch.body, {launch.blocks[axis]}))) axes.push_back(axis);
  }
  const auto on_data = Dependence::on_data(launch.body);
  if (!axes.empty() && steers_loads(on_data)) return std::nullopt;
  return axes;
}

Stmt over_blocks(const Var& variable, const Expr& extent, const Stmt& body) {
  return {For{.variable = variable, .extent = extent, .body = body, .kind = For::Kind::Blocks, .unroll = 1},
          body.where()};
}

/// Makes each block of a grid half as long run two of the user's, from opposite ends of `axis`. Where the work grows
/// steadily along the axis, as under a causal mask, all pairs then take the same time.
void pair_ends(Launch& launch, Slices& slices, size_t axis) {
  const Var index = launch.blocks[axis];
  const Expr extent = cast(DType::Int32, launch.grid[axis]);
  const Var pair("pair");
  for (Stmt* slice : {&slices.producer, &slices.consumer}) {
    const Var end("end");
    const Stmt body =
        block({{Let{index, cast(index->type, select(equal(end, 0), extent - 1 - pair, pair))}, launch.where},
               {Assume{both(index >= 0, index < extent)}, launch.where},
               *slice});
    *slice = over_blocks(end, minimum(extent - pair * 2, 2), body);
  }
  launch.blocks[axis] = pair;
  launch.grid[axis] = (extent + 1) / 2;
}

/// Why blocks that cannot have fixed shares of the grid should not draw tickets either; null if they should.
const char* obstacle_to_tickets(const Launch& launch, const Schedule& schedule, bool is_forced, const Target& target) {
  if (!launch.cluster.empty()) return "its clusters run for different times";
  if (is_forced) return nullptr;
  if (schedule.resident_blocks > 1) return "its blocks run for different times, and hide each other's starts";
  return block_count(launch).constant().value_or(INT64_MAX) > 2 * target.processors ? nullptr : "it has few blocks";
}

/// Has both teams loop over all the user's blocks, of which `draw_tickets` later picks some for each launched one.
void leave_to_tickets(Launch& launch, Slices& slices) {
  const Var position("position");
  const Expr count = block_count(launch);
  for (Stmt* slice : {&slices.producer, &slices.consumer})
    *slice = over_blocks(position, cast(DType::Int32, count), block({locate_block(launch, position), *slice}));
  launch.blocks = {Var("block")};
  launch.grid = {count};
  launch.persistent = launch.draws_tickets = true;
}

}  // namespace

Launch::Order cache_friendly_order(const Launch& launch, const std::vector<EarlyLoad>& loads, const Target& target) {
  if (launch.order.panel > 0 || launch.blocks.size() < 2) return launch.order;
  const auto on_x = Dependence::on_variables(launch.body, {launch.blocks[0]});
  const auto on_y = Dependence::on_variables(launch.body, {launch.blocks[1]});
  double only_x = 0;
  double only_y = 0;
  const auto on_data = Dependence::on_data(launch.body);
  // An index that a table gives, such as a block's expert, seldom changes from one block to the next.
  const auto follows = [&](const Dependence& axis, const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    const auto is_direct = [&](const Expr& start) { return axis.of(start) && !on_data.of(start); };
    return copy ? std::ranges::any_of(copy->from.starts, is_direct) : axis.within(stmt);
  };
  for (const EarlyLoad& load : loads) {
    bool along_x = on_x.within(load.stmt);
    bool along_y = on_y.within(load.stmt);
    if (along_x && along_y) std::tie(along_x, along_y) = std::pair(follows(on_x, load.stmt), follows(on_y, load.stmt));
    if (along_x != along_y) (along_x ? only_x : only_y) += static_cast<double>(load.bytes);
  }
  if (only_x == 0 || only_y == 0) return {};
  return {static_cast<int>(std::bit_floor(
      static_cast<unsigned>(std::sqrt(static_cast<double>(target.rates.resident_blocks) * only_x / only_y) + 1)))};
}

bool is_streamed(const Launch& launch, const Stmt& copy, const Target& target) {
  const Region& from = copy.as<Copy>()->from;
  Expr bytes = integer(bytes_of(from.buffer->type), DType::Int64);
  for (const Expr& extent : from.buffer->shape) bytes = bytes * extent;
  for (size_t axis = 0; axis < launch.blocks.size(); ++axis) {
    const Var& index = launch.blocks[axis];
    bool apart = launch.grid[axis].is(1);
    for (size_t along = 0; along < from.starts.size(); ++along) {
      const Expr step = substitute(from.starts[along], {{index, index + 1}}) - from.starts[along];
      apart = apart || Facts().simplify(step).constant() >= from.extents[along];
    }
    if (!apart) return false;
  }
  return bytes.constant() >= target.rates.cache_bytes;
}

void loop_over_blocks(Launch& launch, Slices& slices, const std::vector<EarlyLoad>& loads, const Schedule& schedule,
                      const Context& context) {
  const auto skip = [&](const char* reason) {
    int64_t bytes = 0;
    for (const EarlyLoad& load : loads) bytes += load.bytes;
    context.report.skipped.push_back({launch.where, "grid", "not persistent", reason, bytes});
  };
  if (any_of(launch.body, waits_for_others)) return skip("its blocks wait for others");
  if (has_own_tile_loop(launch)) return;
  launch.order = cache_friendly_order(launch, loads, context.target);
  if (schedule.sharing_axis) {
    share_loads(launch, slices, *schedule.sharing_axis);
    context.report.schedule.push_back({launch.where, launch.blocks[*schedule.sharing_axis]->name, "in clusters of 2",
                                       "each block loads half of the tiles that both need"});
    if (*schedule.sharing_axis == (launch.order.by_columns ? 0 : 1)) launch.order.panel /= 2;
  }
  if (block_count(launch).is(0)) return;
  const bool is_forced = context.program.options.schedule > 0;
  // A fixed share of uneven blocks would leave processors idle, where the device's own dispatch evens them out.
  const auto uneven = uneven_axes(launch);
  const bool shares_out = uneven && uneven->size() <= 1 && !schedule.starts_in_order;
  const char* obstacle = shares_out ? nullptr : obstacle_to_tickets(launch, schedule, is_forced, context.target);
  if (!schedule.tile_loop || obstacle) {
    if (launch.order.panel > 1)
      context.report.schedule.push_back({launch.where, "grid", text("in panels of {}", launch.order.panel)});
    if (schedule.tile_loop) skip(obstacle);
    return;
  }
  const auto runs_at_once = [&](int64_t resident) {
    const bool does =
        !is_forced && block_count(launch).constant().value_or(INT64_MAX) <= resident * context.target.processors;
    if (does) context.report.schedule.push_back({launch.where, "grid", "one round", "all its blocks run at once"});
    return does;
  };
  if (shares_out && !uneven->empty() && runs_at_once(schedule.resident_blocks)) return;
  // A block may end with its stores in flight, but the next one reuses their sources.
  if (any_of(slices.consumer, is_bulk_store))
    slices.consumer = block({slices.consumer, {Wait{Queue::Stores}, launch.where}});
  const std::string order =
      launch.order.panel > 1 ? text("in panels of {}", launch.order.panel) : "in the grid's order";
  if (!shares_out) {
    context.report.schedule.push_back({launch.where, "grid", "persistent", "blocks run " + order});
    return leave_to_tickets(launch, slices);
  }
  if (!uneven->empty()) {
    context.report.schedule.push_back(
        {launch.where, launch.blocks[uneven->front()]->name, "paired", "long blocks run with short ones"});
    pair_ends(launch, slices, uneven->front());
  }

  const Expr count = block_count(launch);
  const Var first("block");
  const Var round("round");
  const Var rounds("rounds");
  const Var position("position");
  const last_wave::Deal in_turn{.launched_at_most = count,
                                .rounds = (cast(DType::Int32, count) - 1 - first) / launch.launched + 1,
                                .position = round * launch.launched + first};
  const auto shared_out = uneven->empty() && launch.cluster.empty()
                              ? last_wave::split(launch, slices, loads, first, round, context)
                              : std::nullopt;
  // A loop of one round gains nothing, and tempts the device's compiler to keep every address in a register.
  if (!shared_out && runs_at_once(1)) return;
  const last_wave::Deal deal = shared_out.value_or(in_turn);
  for (Stmt* slice : {&slices.producer, &slices.consumer}) {
    const Stmt body = block({deal.each_round,
                             {Let{position, deal.position}, launch.where},
                             {Assume{both(position >= 0, position < count)}, launch.where},
                             locate_block(launch, position),
                             *slice});
    *slice = block({deal.set_up, {Let{rounds, deal.rounds}, launch.where}, over_blocks(round, rounds, body)});
  }
  launch.blocks = {first};
  launch.grid = {deal.launched_at_most};
  launch.persistent = true;
  if (!launch.cluster.empty()) launch.cluster = {volume(launch.cluster)};
  context.report.schedule.push_back({launch.where, "grid", "persistent", "blocks run " + order});
}

}  // namespace tegula
