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

/// A team's loop over blocks, and whether one elected thread runs it alone.
struct Reader {
  const Team& team;
  const For& loop;
  bool is_one_thread;
};

/// Replaces each team's loop. An issuer stands inside the producer team, and has a loop of its own.
Stmt map_readers(const Stmt& stmt, const std::function<Stmt(const Reader&)>& change, const Team* team = nullptr,
                 bool is_one_thread = false) {
  if (is_over_blocks(stmt)) return change({*team, *stmt.as<For>(), is_one_thread});
  if (stmt.is<Team>()) team = stmt.as<Team>();
  is_one_thread = is_one_thread || (stmt.is<If>() && is_elected(stmt.as<If>()->condition));
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return map_readers(inner, change, team, is_one_thread); }});
}

class Tickets {
 public:
  static constexpr int64_t kSharedBytes = 2 * Placement::kChunkBytes;

  Tickets(const Launch& launch, int warp_size) : launch_(launch), where_(launch.where) {
    int readers = 0;
    map_readers(launch.body, [&](const Reader& reader) {
      readers += reader.is_one_thread ? 1 : reader.team.count / warp_size;
      return Stmt();
    });
    const auto at = [&](const Buffer& buffer, int64_t offset) {
      return changed(buffer, [&](BufferNode& node) { node.offset = start(launch) + offset; });
    };
    barriers_ = at(make_ring_barriers("ticket", 1, 1, readers, where_), 0);
    shown_ = at(make_buffer("ticket", DType::Int32, Scope::Shared, {1}, where_), Placement::kChunkBytes);
  }

  static int64_t start(const Launch& launch) { return round_up(launch.shared_bytes, Placement::kChunkBytes); }
  std::vector<Buffer> workspaces() const { return {flag_.buffer, counter_.buffer}; }

  Stmt drawn_by(const Reader& reader) const {
    const auto& [team, loop, is_one_thread] = reader;
    const Expr leads = team.role != Team::Role::Producer ? boolean(false)
                       : is_one_thread                   ? boolean(true)
                                                         : equal(launch_.thread, team.first);
    const Var round("round");
    const Element own{make_buffer("drawn", DType::Int32, Scope::Local, {1}, where_), {0}};
    const Stmt arrive(Arrive{free()}, where_);
    const Stmt release = is_one_thread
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
  launch.body = map_readers(launch.body, [&](const Reader& reader) {
    return fits ? tickets.drawn_by(reader) : in_turn(reader.loop, launch);
  });
  if (!fits) return launch;
  context.report.schedule.push_back({launch.where, "blocks", "drawn by ticket", "whichever is free takes the next"});
  launch.shared_bytes = bytes;
  launch.workspaces = tickets.workspaces();
  launch.blocks_wait = true;
  return launch;
}

}  // namespace tegula
