// Hands the products that need nothing from the consumers to an idle warp of the producer team, the issuer. Their sums
// become a ring in tensor memory, so the next ones form while the consumers work on the last.
//
//   consumers: for k: { await(a, b); gemm(a, b, c); release(a, b) }; copy(c, registers); ...
//   =>  issuer:    acquire(c); for k: { await(a, b); gemm(a, b, c); release(a, b) }; arrive(c)
//       consumers: await(c); copy(c, registers); release(c); ...
//
// That puts a GEMM's epilogue under the next tile's products, and attention's softmax under the next scores.
#include <algorithm>
#include <map>
#include <utility>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "ir/jumps.h"
#include "ir/traits.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/rings.h"
#include "passes/shared/teams.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

bool is_load_of(const Stmt& stmt, const Buffer& sums) {
  const auto* copy = stmt.as<TensorCopy>();
  return copy && !copy->stores && copy->tile.buffer == sums;
}

/// Whether the first product that `stmt` adds to `sums` surely runs, and clears them.
bool clears_first(const Stmt& stmt, const Buffer& sums, const Facts& facts) {
  if (const auto* gemm = stmt.as<Gemm>()) return facts.prove(gemm->clear);
  const auto* loop = stmt.as<For>();
  if (!loop || jumps_out(loop->body) || !facts.prove(loop->extent > 0)) return false;
  const Stmts body = statements_of(substitute(loop->body, {{loop->variable, integer(0, loop->variable->type)}}));
  return clears_first(*std::ranges::find_if(body, [&](const Stmt& one) { return buffers_in(one).contains(sums); }),
                      sums, facts);
}

/// Finds out whether the life of an accumulator is a series of turns: products that start it afresh, and
/// then one load in the same sequence.
class TurnFinder {
 public:
  TurnFinder(const Buffer& sums, const Dependence& on_consumers) : sums_(sums), on_consumers_(on_consumers) {}

  bool has_turns(const Stmt& body, const Facts& facts) {
    return in_sequence(body, facts, false) && (all_clear_ || (turns_ == 1 && !repeats_));
  }

 private:
  bool in_sequence(const Stmt& body, Facts facts, bool repeats) {
    bool is_open = false;
    for (const Stmt& stmt : statements_of(body)) {
      const bool is_named = buffers_in(stmt).contains(sums_);
      const auto copies_it = [&](const Stmt& inner) {
        return inner.is<TensorCopy>() && buffers_in(inner).contains(sums_);
      };
      if (is_load_of(stmt, sums_)) {
        if (!std::exchange(is_open, false)) return false;
      } else if (any_of(stmt, copies_it)) {
        if (is_open || !in_control(stmt, facts, repeats)) return false;
      } else {
        has_waited_ = has_waited_ || any_of(stmt, waits_for_others);
        if (is_named && !is_open) {
          is_open = true;
          ++turns_;
          repeats_ = repeats_ || repeats;
          all_clear_ = all_clear_ && clears_first(stmt, sums_, facts);
        }
        if ((is_open && jumps_out(stmt)) || (is_named && !can_issue(stmt))) return false;
      }
      facts = facts.after(stmt);
    }
    return !is_open;
  }

  bool in_control(const Stmt& stmt, const Facts& facts, bool repeats) {
    if (!stmt.is<If, For, While>() || on_consumers_.steers(stmt)) return false;
    repeats = repeats || stmt.is<While>() || (stmt.is<For>() && stmt.as<For>()->kind != For::Kind::Blocks);
    bool suits = true;
    map_children(stmt, facts, [&](const Stmt& inner, const Facts& known) {
      suits = suits && in_sequence(inner, known, repeats);
      return inner;
    });
    return suits;
  }

  /// What follows a wait for other blocks may rely on their data, which the issuer has not waited for.
  bool can_issue(const Stmt& products) const {
    return !has_waited_ && !any_of(products, [&](const Stmt& stmt) {
      if (!buffers_in(stmt).contains(sums_)) return false;
      return stmt.is<Gemm>() ? on_consumers_.within(stmt) : on_consumers_.steers(stmt);
    });
  }

  Buffer sums_;
  const Dependence& on_consumers_;
  int turns_ = 0;
  bool repeats_ = false;  ///< A turn comes round again within one block of the user's.
  bool all_clear_ = true;
  bool has_waited_ = false;
};

/// The accumulators whose products the issuer starts, and the rings that it then reads in the consumers' place.
struct Handover {
  BufferSet sums, barriers;

  bool has(const Stmt& stmt) const {
    if (const auto* step = stmt.as<RingStep>()) return barriers.contains(step->barriers);
    return stmt.is<Gemm>() && sums.contains(stmt.as<Gemm>()->c.buffer);
  }

  /// Leaves out the accumulators with an operand that the producer does not load, or whose ring the consumers need too.
  void settle(const Stmt& body) {
    std::map<Buffer, Buffer, BufferOrder> barriers_of;
    walk(body, [&](const Stmt& stmt) {
      for (const Buffer& tile : stmt.is<RingStep>() ? stmt.as<RingStep>()->tiles : std::vector<Buffer>())
        barriers_of[tile] = stmt.as<RingStep>()->barriers;
    });
    walk(body, [&](const Stmt& stmt) {
      const auto* gemm = stmt.as<Gemm>();
      if (gemm && !(barriers_of.contains(gemm->a.buffer) && barriers_of.contains(gemm->b.buffer)))
        sums.erase(gemm->c.buffer);
    });
    BufferSet kept;
    for (bool changes = true; changes;) {
      changes = false;
      barriers.clear();
      walk(body, [&](const Stmt& stmt) {
        for (const Access& access : stmt.is<RingStep>() ? std::vector<Access>() : own_accesses(stmt)) {
          const auto ring = barriers_of.find(root(access.buffer));
          if (ring == barriers_of.end()) continue;
          if (!has(stmt)) {
            changes = kept.insert(ring->second).second || changes;
          } else if (kept.contains(ring->second)) {
            sums.erase(stmt.as<Gemm>()->c.buffer);
            changes = true;
          } else {
            barriers.insert(ring->second);
          }
        }
      });
    }
  }
};

/// An accumulator as a ring, which the issuer fills.
struct SumsRing {
  Buffer slots, barriers, filling, reading, freeing;

  Expr slot(const Buffer& cursor) const { return slots->shape[0].is(1) ? Expr(0) : load({cursor, {0}}); }
  Stmt step(RingStep::Kind kind, const Buffer& cursor, const SourceLocation& where) const {
    return {RingStep{kind, {slots}, barriers, cursor}, where};
  }
};

class IssueSplitter {
 public:
  IssueSplitter(const Handover& handover, const std::map<Buffer, SumsRing, BufferOrder>& rings,
                const Dependence& on_consumers)
      : handover_(handover), rings_(rings), on_consumers_(on_consumers) {}

  /// The issuer's part is the `producer`.
  Slices slice(const Stmt& body) const {
    Stmts consumer = statements_of(body);
    Stmts issuer(consumer.size());
    std::map<Buffer, std::pair<size_t, size_t>, BufferOrder> turns;  // The first and last statement of each so far.
    for (size_t index = 0; index < consumer.size(); ++index) {
      const Stmt stmt = consumer[index];
      const auto* copy = stmt.as<TensorCopy>();
      if (const auto turn = copy ? turns.extract(copy->tile.buffer) : decltype(turns)::node_type()) {
        hand_over(turn.key(), issuer[turn.mapped().first], issuer[turn.mapped().second], consumer[index]);
        continue;
      }
      for (const Buffer& buffer : buffers_in(stmt)) {
        if (rings_.contains(buffer)) turns.try_emplace(buffer, index, index).first->second.second = index;
      }
      const Slices parts = slice_one(stmt);
      issuer[index] = parts.producer;
      consumer[index] = parts.consumer;
    }
    return {block(issuer), block(consumer)};
  }

 private:
  Slices slice_one(const Stmt& stmt) const {
    if (handover_.has(stmt)) {
      if (const auto* step = stmt.as<RingStep>())
        return {stmt.with(&RingStep::after_products, step->kind == RingStep::Kind::Release), {}};
      const Buffer& sums = stmt.as<Gemm>()->c.buffer;
      const SumsRing& ring = rings_.at(sums);
      return {in_slot(stmt.with(&Gemm::signalled, true), {{sums, ring.slots}}, ring.slot(ring.filling)), {}};
    }
    if (stmt.is<If, For, While>() && !on_consumers_.steers(stmt))
      return slice_control(stmt, {}, [&](const Stmt& inner, const Facts&) { return slice(inner); });
    return {is_common_scalar_work(stmt, on_consumers_) ? stmt : Stmt(), stmt};
  }

  void hand_over(const Buffer& sums, Stmt& first, Stmt& last, Stmt& copy) const {
    using enum RingStep::Kind;
    const SumsRing& ring = rings_.at(sums);
    const SourceLocation where = copy.where();
    const Arrive full{.barrier = {ring.barriers, {ring.slot(ring.filling)}}, .after_products = true};
    first = block({ring.step(Acquire, ring.filling, where), first});
    last = block({last, {full, where}});
    copy = block({ring.step(Await, ring.reading, where), in_slot(copy, {{sums, ring.slots}}, ring.slot(ring.reading)),
                  ring.step(Release, ring.freeing, where)});
  }

  const Handover& handover_;
  const std::map<Buffer, SumsRing, BufferOrder>& rings_;
  const Dependence& on_consumers_;
};

bool is_loaded_in_loop(const Stmt& body, const Buffer& sums) {
  return any_of(body, [&](const Stmt& stmt) {
    return stmt.is<For, While>() && any_of(stmt, [&](const Stmt& inner) { return is_load_of(inner, sums); });
  });
}

}  // namespace

Launch issue_apart(Launch launch, const Context& context) {
  const int warp = context.target.warp_size;
  const Stmt producer = team_with(launch.body, Team::Role::Producer);
  const auto gathers = [](const Stmt& stmt) {
    return stmt.is<RingStep>() && is_filled_by_team(stmt.as<RingStep>()->barriers);
  };
  if (!producer || producer.as<Team>()->count < 2 * warp || !any_of(launch.body, is_tensor_gemm) ||
      any_of(producer, gathers))
    return launch;
  const Stmt consumer = team_with(launch.body, Team::Role::Consumer);
  const Team& consumers = *consumer.as<Team>();
  const Dependence on_consumers = on_consumers_own(launch, consumers.body, context);

  Handover handover;
  for (const Buffer& sums : tensor_residents(consumer)) {
    if (sums->self_ordered && TurnFinder(sums, on_consumers).has_turns(consumers.body, context.facts(launch)))
      handover.sums.insert(sums);
  }
  handover.settle(consumers.body);
  if (handover.sums.empty()) return launch;

  int64_t room = context.target.tensor_columns - tensor_columns(launch.body);
  std::map<Buffer, SumsRing, BufferOrder> rings;
  Stmts issuer_cursors, consumer_cursors;
  for (const Buffer& sums : handover.sums) {
    const int slots = room >= tensor_columns(sums) && is_loaded_in_loop(consumers.body, sums) ? 2 : 1;
    room -= (slots - 1) * tensor_columns(sums);
    const SourceLocation& where = sums->where;
    rings[sums] = {.slots = make_ring(sums, slots),
                   .barriers = make_ring_barriers(sums->name, slots, 1, consumers.count / warp, where),
                   .filling = make_cursor(sums->name + "_filling", slots, issuer_cursors, where),
                   .reading = make_cursor(sums->name + "_reading", slots, consumer_cursors, where),
                   .freeing = make_cursor(sums->name + "_freeing", slots, consumer_cursors, where)};
    context.report.schedule.push_back({where, sums->name, text("ring of {} in tensor memory", slots),
                                       "a warp of its own issues the products, ahead of the consumers"});
  }

  const Slices slices = IssueSplitter(handover, rings, on_consumers).slice(consumers.body);
  const Team issuer{producer.as<Team>()->first + warp, warp, duplicate(block({block(issuer_cursors), slices.producer})),
                    0, Team::Role::Issuer};
  launch.body =
      replace_team(launch.body, producer.with(&Team::body, block({producer.as<Team>()->body, {issuer, launch.where}})));
  launch.body =
      replace_team(launch.body, consumer.with(&Team::body, block({block(consumer_cursors), slices.consumer})));

  // The end of the products alone now frees a slot of their operands.
  BufferMap recounted;
  for (const Buffer& barriers : handover.barriers) {
    recounted[barriers] = changed(barriers, [](BufferNode& node) {
      std::fill(node.arrivals.begin() + std::ssize(node.arrivals) / 2, node.arrivals.end(), 1);
    });
  }
  launch.body = replace_buffers(launch.body, recounted);
  return launch;
}

}  // namespace tegula
