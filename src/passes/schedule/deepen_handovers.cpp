// Gives a pipelined loop its stages where the user's own teams hand tiles over through a pair of phase barriers. The
// tiles and both barriers get a slot for each stage, so the loads run that many rounds ahead.
//
//   for k, stages=s:  team { await(free, k + 1); load(tile, full); arrive(full) }
//                     team { await(full, k); use(tile); arrive(free) }
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "passes/schedule/schedule.h"
#include "passes/shared/bulk_copies.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

/// A team that waits for one barrier, works, and arrives on another.
struct Turn {
  Buffer awaited, signalled;
  Stmts work;
};

/// Empty unless the team of round `k` waits for the phase `k + lead`.
std::optional<Turn> turn_of(const Stmt& stmt, const For& loop, int lead) {
  const Stmts body = stmt.is<Team>() ? statements_of(stmt.as<Team>()->body) : Stmts();
  const auto* await = body.size() > 2 ? body.front().as<AwaitPhase>() : nullptr;
  const auto* arrive = await ? body.back().as<Arrive>() : nullptr;
  if (!arrive || arrive->block || !arrive->counts) return std::nullopt;
  const Turn turn{await->barrier.buffer, arrive->barrier.buffer, {body.begin() + 1, body.end() - 1}};
  const Facts facts = Facts().within(loop.variable, loop.extent);
  const bool follows = same(facts.simplify(await->parity), facts.simplify((loop.variable + lead) % 2));
  if (!follows || turn.awaited->arrivals.size() != 1 || turn.signalled->arrivals.size() != 1) return std::nullopt;
  return turn;
}

/// The tiles that `filler` hands to `reader`, if nothing else passes between the two.
BufferSet handed_tiles(const Turn& filler, const Turn& reader, const Effects& whole, const Facts& facts,
                       const Context& context) {
  if (filler.awaited != reader.signalled || filler.signalled != reader.awaited || filler.awaited == reader.awaited)
    return {};
  if (!is_filled_by_team(filler.signalled)) return {};
  BufferSet tiles;
  for (const Stmt& stmt : filler.work) {
    const auto* copy = stmt.as<BulkCopy>();
    if (!copy || !copy->barrier || copy->barrier->buffer != filler.signalled || copy->receivers != 0 || copy->paired ||
        overwritten_by({copy->plain(), stmt.where()}) != copy->to.buffer ||
        !bulk_obstacle(copy->plain(), facts, context).empty()) {
      return {};
    }
    if (std::ranges::any_of(effects_of(stmt).reads, [&](const Buffer& read) {
          return read != filler.signalled && (read->scope != Scope::Global || whole.clobbers(read));
        })) {
      return {};
    }
    tiles.insert(copy->to.buffer);
  }
  bool only_reads = !jumps_out(block(reader.work));
  walk(block(reader.work), [&](const Stmt& stmt) {
    only_reads = only_reads && !stmt.is<Foreign>() && traits_of(stmt).signals <= Peers::Team &&
                 traits_of(stmt).waits_for <= Peers::Team;
    for (const Access& access : own_accesses(stmt)) {
      if (tiles.contains(root(access.buffer)))
        only_reads = only_reads && access.kind == Access::Kind::Read && !access.buffer->base;
    }
  });
  return only_reads ? tiles : BufferSet();
}

Stmt deepened(const Stmts& body, size_t position, const Facts& facts, const Context& context) {
  const Stmt& stmt = body[position];
  const auto* loop = stmt.as<For>();
  const int slots = loop ? context.budget.slots(loop->stages) : 0;
  Stmts teams = slots > 1 ? statements_of(loop->body) : Stmts();
  if (teams.size() != 2 || loop->extent->reads_memory) return stmt;
  const size_t first = turn_of(teams[0], *loop, 1) ? 0 : 1;
  const auto filler = turn_of(teams[first], *loop, 1);
  const auto reader = turn_of(teams[1 - first], *loop, 0);
  if (!filler || !reader) return stmt;
  const BufferSet tiles =
      handed_tiles(*filler, *reader, effects_of(block(body)), facts.within(loop->variable, loop->extent), context);
  if (tiles.empty()) return stmt;

  BufferMap rings, barriers;
  std::vector<std::string> names;
  for (const Buffer& tile : tiles) {
    rings.emplace(tile, make_ring(tile, slots));
    names.push_back(tile->name);
  }
  for (const Buffer& barrier : {filler->awaited, filler->signalled}) {
    barriers.emplace(barrier, changed(barrier, [&](BufferNode& node) {
                       node.shape = {slots};
                       node.arrivals.resize(slots, node.arrivals.front());
                     }));
  }
  Stmts rest = body;
  rest[position] = {};
  if (std::ranges::any_of(buffers_in(block(rest)),
                          [&](const Buffer& used) { return rings.contains(used) || barriers.contains(used); })) {
    return stmt;
  }

  const Expr slot = loop->variable % slots;
  for (size_t index = 0; index < teams.size(); ++index) {
    const Stmt moved = rewrite_elements(in_slot(teams[index], rings, slot), [&](const Element& element) {
      return barriers.contains(element.buffer) ? Element{barriers.at(element.buffer), {slot}} : element;
    });
    teams[index] = rewrite_each<AwaitPhase>(moved, [&](const AwaitPhase&, const Stmt& await) {
      return await.with(&AwaitPhase::parity, (loop->variable / slots + (index == first ? 1 : 0)) % 2);
    });
  }
  context.report.schedule.push_back({stmt.where(), join(names), text("ring of {}", slots), "filled by your team"});
  // As written, the filler leaves the loop only once the reader has ended the last round but one.
  const Expr last = loop->extent - 2;
  const Stmt catch_up(AwaitPhase{{barriers.at(filler->awaited), {last % slots}}, last / slots % 2}, stmt.where());
  return block({stmt.with(&For::body, block(teams)), teams[first].with(&Team::body, when(last >= 0, catch_up))});
}

}  // namespace

Launch deepen_handovers(Launch launch, const Context& context) {
  // A loop inside another would start each time at the phase where it last ended.
  Stmts body = statements_of(launch.body);
  Facts facts = context.facts(launch);
  for (size_t position = 0; position < body.size(); ++position) {
    body[position] = deepened(body, position, facts, context);
    facts = facts.after(body[position]);
  }
  launch.body = block(body);
  return launch;
}

}  // namespace tegula
