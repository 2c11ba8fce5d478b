// Has each block of a persistent grid take the next of the user's blocks whenever it is free, as the device's own
// dispatch would, but with the next one's loads under this one's stores. Uneven blocks then even out, and neighbours
// start together, so that they find each other's tiles in the cache.
//
// Until here, each team loops over all positions of the grid. A block now starts at its own index. After that, one
// thread of the producer draws a ticket from a counter in a workspace, and shows it to the others in shared memory.
// Runs once tiles are lowered, so that no pass takes these signals for ones that order the user's data.
#include <algorithm>

#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/lower/lower.h"
#include "passes/shared/flags.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

bool is_over_blocks(const Stmt& stmt) { return stmt.is<For>() && stmt.as<For>()->kind == For::Kind::Blocks; }

bool is_elected(const Expr& condition) {
  bool found = false;
  walk(condition,
       [&](const Expr& node) { found = found || (node->op == Op::Call && node->function == Function::Elect); });
  return found;
}

/// Whether one thread alone runs the team's loop.
bool is_one_thread(const Team& team) {
  return any_of(team.body, [](const Stmt& stmt) {
    return stmt.is<If>() && is_elected(stmt.as<If>()->condition) && any_of(stmt, is_over_blocks);
  });
}

class Tickets {
 public:
  static constexpr int64_t kSharedBytes = 2 * Placement::kChunkBytes;

  Tickets(const Launch& launch, int warp_size) : launch_(launch), where_(launch.where), warp_size_(warp_size) {
    int readers = 0;
    walk(launch.body, [&](const Stmt& stmt) {
      const auto* team = stmt.as<Team>();
      if (team && any_of(stmt, is_over_blocks)) readers += is_one_thread(*team) ? 1 : team->count / warp_size;
    });
    const auto at = [&](const Buffer& buffer, int64_t offset) {
      return changed(buffer, [&](BufferNode& node) { node.offset = start(launch) + offset; });
    };
    barriers_ = at(make_ring_barriers("ticket", 1, 1, readers, where_), 0);
    shown_ = at(make_buffer("ticket", DType::Int32, Scope::Shared, {1}, where_), Placement::kChunkBytes);
  }

  static int64_t start(const Launch& launch) { return round_up(launch.shared_bytes, Placement::kChunkBytes); }
  std::vector<Buffer> workspaces() const { return {flag_.buffer, counter_.buffer}; }

  Stmt in_team(const Team& team, const For& loop) const {
    const Expr leads = team.role != Team::Role::Producer ? boolean(false)
                       : is_one_thread(team)             ? boolean(true)
                                                         : equal(launch_.thread, team.first);
    const Var round("round");
    const Element own{make_buffer("drawn", DType::Int32, Scope::Local, {1}, where_), {0}};
    const Stmt arrive(Arrive{free()}, where_);
    const Stmt release = is_one_thread(team)
                             ? arrive
                             : block({{Barrier{Barrier::Span::Warp}, where_}, when(call(Function::Elect, {}), arrive)});
    const Expr has_more = launch_.launched < loop.extent;
    const Stmt next = block({when(negation(has_more), {Jump{}, where_}),
                             when(leads, draw(round, loop.extent)),
                             {AwaitPhase{full(), (round - 1) % 2}, where_},
                             assign(own, load({shown_, {0}}), where_),
                             release,
                             when(load(own) >= loop.extent, {Jump{}, where_})});
    const Stmt body = block({when(round > 0, next),
                             {Let{loop.variable, load(own)}, where_},
                             {Assume{both(loop.variable >= 0, loop.variable < loop.extent)}, where_},
                             loop.body});
    const Stmt open = block({{Atomic{Atomic::Kind::Store, counter_, 0}, where_}, raise_flag(flag_, where_)});
    return block({when(both(leads, both(has_more, equal(launch_.blocks[0], 0))), open),
                  {Allocate{own.buffer}, where_},
                  assign(own, launch_.blocks[0], where_),
                  {For{round, INT32_MAX, body, For::Kind::Blocks, 1}, where_}});
  }

 private:
  Element full() const { return {barriers_, {0}}; }
  Element free() const { return {barriers_, {1}}; }

  /// One ticket follows each of the `count` blocks, so whoever draws the last knows that nobody needs the flag again.
  Stmt draw(const Var& round, const Expr& count) const {
    const Var before("before");
    return block({when(equal(round, 1), await_flag(flag_, where_)),
                  {Atomic{Atomic::Kind::Add, counter_, 1, before, MemoryOrder::AcquireRelease}, where_},
                  when(equal(before, count - 1), lower_flag(flag_, where_)),
                  {AwaitPhase{free(), round % 2}, where_},
                  assign({shown_, {0}}, minimum(before, count - launch_.launched) + launch_.launched, where_),
                  {Arrive{full()}, where_}});
  }

  const Launch& launch_;
  SourceLocation where_;
  int warp_size_;
  Buffer barriers_, shown_;
  Element flag_{make_flags(1), {0}};
  Element counter_{make_workspace("tickets", DType::Int32, {1}), {0}};
};

/// The same positions, dealt out in turn.
Stmt in_turn(const For& loop, const Launch& launch) {
  const Var round("round");
  const Expr first = launch.blocks[0];
  const Stmt body = block({{Let{loop.variable, round * launch.launched + first}, launch.where},
                           {Assume{both(loop.variable >= 0, loop.variable < loop.extent)}, launch.where},
                           loop.body});
  return {For{round, (loop.extent - 1 - first) / launch.launched + 1, body, For::Kind::Blocks, 1}, launch.where};
}

}  // namespace

Launch draw_tickets(Launch launch, const Context& context) {
  if (!launch.draws_tickets) return launch;
  const Tickets tickets(launch, context.target.warp_size);
  const int64_t bytes = Tickets::start(launch) + Tickets::kSharedBytes;
  const bool fits = bytes <= context.target.shared_bytes;
  launch.body = rewrite_each<Team>(launch.body, [&](const Team& team, const Stmt& stmt) {
    return rewrite_each<For>(stmt, [&](const For& loop, const Stmt& same) {
      return !is_over_blocks(same) ? same : fits ? tickets.in_team(team, loop) : in_turn(loop, launch);
    });
  });
  if (!fits) return launch;
  context.report.schedule.push_back({launch.where, "blocks", "drawn by ticket", "whichever is free takes the next"});
  launch.shared_bytes = bytes;
  launch.workspaces = tickets.workspaces();
  launch.blocks_wait = true;
  return launch;
}

}  // namespace tegula
