// Waits for each asynchronous GEMM just before the first statement that depends on it, and for bulk stores before their
// threads exit. A ring's slot that a GEMM still reads is released after that wait, so that a chain of products runs
// under the arithmetic between them. Runs before barriers are placed, which must come after the waits that they
// publish.
#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "ir/jumps.h"
#include "ir/traits.h"
#include "passes/shared/rings.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

using Quirks = Target::Quirks;

/// Each statement is held against every GEMM in flight, and so many keep any unit busy.
constexpr size_t kMostInFlight = 32;

/// The buffers that the unit goes on reading and writing after `gemm` is issued.
Effects lingering_effects(const Stmt& gemm) {
  const Gemm& node = *gemm.as<Gemm>();
  Effects effects{{root(node.a.buffer), root(node.b.buffer)}, {node.c.buffer}};
  if (node.pattern) effects.reads.insert(node.pattern->buffer);
  return effects;
}

/// Whether `later` must not start while `gemm` runs.
bool must_follow(const Stmt& later, const Stmt& gemm, const Quirks& quirks) {
  if (is_step(later, RingStep::Kind::Await)) return false;  // It moves on to another slot.
  if (is_asynchronous_gemm(later)) {
    const Effects earlier = lingering_effects(gemm);
    const Effects own = lingering_effects(later);
    // The unit orders products that add to one accumulator.
    if (quirks.reuses_cleared_sums && !later.as<Gemm>()->clear.is(0)) return own.conflicts(earlier);
    return Effects{own.reads}.conflicts(earlier) || own.conflicts({earlier.reads});
  }
  // The user's waits count a product that finishes at once, and so take those before it to be finished too.
  if (later.is<Gemm>() && later.as<Gemm>()->user_waits) return true;
  // Other threads take a barrier or an arrival to mean that this one has finished reading.
  const auto signals = [&](const Stmt& inner) {
    // Where the user places the waits, an arrival is theirs to order.
    const Peers told = traits_of(inner).signals;
    return inner.is<Team>() || (told >= Peers::Team && !(told == Peers::OtherTeams && gemm.as<Gemm>()->user_waits));
  };
  // Whoever divides a kernel into stages has counted its registers for products that end within their stage.
  if (!gemm.as<Gemm>()->user_waits && any_of(later, waits_for_team)) return true;
  return jumps_out(later) || any_of(later, signals) || effects_of(later).conflicts(lingering_effects(gemm));
}

/// The GEMMs that may be in flight, oldest first.
class InFlight {
 public:
  void issue(const Stmt& gemm) {
    commit();
    std::erase_if(groups_, [&](const Group& group) { return group.gemm.id() == gemm.id(); });
    groups_.push_back({gemm});
  }
  void commit() {
    for (Group& group : groups_) ++group.age;
  }
  size_t size() const { return groups_.size(); }
  bool are_all_users() const {
    return std::ranges::all_of(groups_, [](const Group& group) { return group.gemm.as<Gemm>()->user_waits; });
  }

  /// Adds those of another way to the same place. With `loop`, that is from the end of its previous iteration. True if
  /// any was not known to be so young.
  bool join(const InFlight& other, const For* loop = nullptr) {
    bool grew = false;
    for (Group group : other.groups_) {
      if (loop) group.left_by = loop;
      const auto known = std::ranges::find(groups_, group.gemm.id(), [](const Group& one) { return one.gemm.id(); });
      grew = grew || known == groups_.end() || group.age < known->age;
      if (known == groups_.end()) {
        groups_.push_back(group);
      } else {
        *known = {group.gemm, std::min(group.age, known->age),
                  group.left_by == known->left_by ? group.left_by : nullptr};
      }
    }
    return grew;
  }
  void leave(const For* loop) {
    for (Group& group : groups_) group.left_by = group.left_by == loop ? nullptr : group.left_by;
  }

  /// A wait that leaves at most `pending` groups; null if it would end no GEMM.
  Stmt retire(size_t pending, const SourceLocation& where) {
    Effects done;
    const auto is_done = [&](const Group& group) { return group.age >= pending; };
    for (const Group& group : groups_) done.add(is_done(group) ? lingering_effects(group.gemm) : Effects());
    if (std::erase_if(groups_, is_done) == 0) return {};
    for (const Group& running : groups_) done.writes.erase(running.gemm.as<Gemm>()->c.buffer);
    return {Wait{Queue::Matrix,
                 static_cast<int>(pending),
                 {done.reads.begin(), done.reads.end()},
                 {done.writes.begin(), done.writes.end()}},
            where};
  }

  bool holds_up(const Stmt& later, const Quirks& quirks) const {
    return std::ranges::any_of(groups_, [&](const Group& group) { return must_follow(later, group.gemm, quirks); });
  }

  Stmt retire_for(const Stmt& later, const Quirks& quirks) {
    size_t pending = kMostInFlight;
    for (const Group& group : groups_) {
      if (group.age < pending && must_follow(as_seen_by(group, later), group.gemm, quirks)) pending = group.age;
    }
    return retire(pending, later.where());
  }

 private:
  struct Group {
    Stmt gemm;
    size_t age = 0;                ///< How many groups at least were committed after its last run.
    const For* left_by = nullptr;  ///< Set if it can only stem from an earlier iteration of this loop.
  };

  /// A GEMM that clears only in a loop's first iteration does not clear what an earlier one is still adding to.
  static Stmt as_seen_by(const Group& group, const Stmt& later) {
    if (!group.left_by || !later.is<Gemm>()) return later;
    return later.with(&Gemm::clear, Facts().assuming(group.left_by->variable > 0).simplify(later.as<Gemm>()->clear));
  }

  std::vector<Group> groups_;
};

/// A wait that is hoisted within its basic block passes the arithmetic that was meant to run in the GEMM's shadow.
/// Waiting again for a ring's slot that is already full costs one test, and ends the block. Null where there is no such
/// arithmetic at the end of `earlier`, or no such slot.
Stmt hold_back(const Stmts& earlier, size_t pending) {
  BufferSet computed;
  BufferSet released;
  bool in_shadow = true;
  for (auto stmt = earlier.rbegin(); stmt != earlier.rend(); ++stmt) {
    in_shadow = in_shadow && !stmt->is<Wait, Commit>();
    for (const Buffer& written : in_shadow ? effects_of(*stmt).writes : BufferSet()) {
      if (written->scope == Scope::Fragment) computed.insert(written);
    }
    const auto* step = stmt->as<RingStep>();
    if (!step || in_shadow || computed.empty() || step->kind != RingStep::Kind::Await ||
        released.contains(step->barriers)) {
      if (is_step(*stmt, RingStep::Kind::Release)) released.insert(step->barriers);
      continue;
    }
    return block(
        {{Wait{Queue::Matrix, static_cast<int>(pending), {}, {computed.begin(), computed.end()}}, stmt->where()},
         {AwaitPhase{{step->barriers, {load({step->cursor, {0}})}}, load({step->cursor, {1}}), true}, stmt->where()}});
  }
  return {};
}

/// A loop that only accumulates can leave each iteration's products running while the next are issued. It then
/// releases each slot of its rings one iteration late. Null for any other loop.
Stmt overlap_iterations(const Stmt& stmt, const Quirks& quirks) {
  const For& loop = *stmt.as<For>();
  if (loop.kind == For::Kind::Blocks) return {};  // A block need not start at its first position.
  const SourceLocation& where = stmt.where();
  Stmts gemms, releases, rest;
  Stmts followers;  // `rest` as it runs once products are in flight.
  Facts later = Facts().assuming(loop.variable > 0);
  for (const Stmt& inner : statements_of(loop.body)) {
    later = later.after(inner);
    const bool can_be_late = is_step(inner, RingStep::Kind::Release) && slots_of(*inner.as<RingStep>()) > 1;
    (can_be_late ? releases : rest).push_back(inner);
    if (!can_be_late) followers.push_back(inner);
    if (is_asynchronous_gemm(inner)) {
      const Gemm& gemm = *inner.as<Gemm>();
      const auto shares_sums = [&](const Stmt& other) { return other.as<Gemm>()->c.buffer == gemm.c.buffer; };
      if (std::ranges::none_of(gemms, shares_sums))
        followers.back() = inner.with(&Gemm::clear, later.simplify(gemm.clear));
      gemms.push_back(inner);
      rest.emplace_back(Commit{Queue::Matrix}, inner.where());
    } else if (any_of(inner, is_asynchronous_gemm)) {
      return {};
    }
  }
  if (gemms.size() > kMostInFlight) return {};
  InFlight in_flight;
  for (const Stmt& gemm : gemms) {
    if (gemm.as<Gemm>()->user_waits || gemm.as<Gemm>()->a.buffer->scope != Scope::Shared) return {};
    if (std::ranges::any_of(followers, [&](const Stmt& other) { return must_follow(other, gemm, quirks); })) return {};
    in_flight.issue(gemm);
  }
  const auto after_products =
      std::find_if(rest.rbegin(), rest.rend(), [](const Stmt& inner) { return inner.is<Commit>(); }).base();
  rest.insert(after_products,
              {{Wait{Queue::Matrix, static_cast<int>(gemms.size())}, where}, when(loop.variable > 0, block(releases))});
  const Stmt body = block(rest);
  return block({stmt.with(&For::body, body), in_flight.retire(0, where), when(loop.extent > 0, block(releases))});
}

/// Writes out a loop that is to be unrolled, if its products may run on until a wait of the user's after it.
Stmt write_out(const For& loop, const Stmt& stmt) {
  constexpr int64_t kMostRounds = 16;
  const auto runs_on = [](const Stmt& inner) { return is_asynchronous_gemm(inner) && inner.as<Gemm>()->user_waits; };
  const int64_t extent = loop.extent.constant().value_or(INT64_MAX);
  if (loop.unroll != For::kUnrollFully || extent > kMostRounds || jumps_out(loop.body) || contains<Assume>(stmt) ||
      !any_of(stmt, runs_on)) {
    return stmt;
  }
  Stmts rounds;
  for (int64_t round = 0; round < extent; ++round)
    rounds.push_back(duplicate(substitute(loop.body, {{loop.variable, integer(round, loop.variable->type)}})));
  return block(rounds);
}

Stmt with_waits(const Stmt& body, InFlight& in_flight, const Quirks& quirks);

/// `body` with its waits, the last of which leaves nothing in flight.
Stmt with_all_waits(const Stmt& body, const Quirks& quirks) {
  InFlight in_flight;
  const Stmt placed = with_waits(body, in_flight, quirks);
  return block({placed, in_flight.retire(0, body.where())});
}

bool is_users_wait(const Stmt& stmt) { return stmt.is<Wait>() && stmt.as<Wait>()->queue == Queue::Matrix; }
bool is_users_commit(const Stmt& stmt) { return stmt.is<Commit>() && stmt.as<Commit>()->queue == Queue::Matrix; }

bool concerns_unit(const Stmt& stmt) { return stmt.is<Gemm>() || is_users_wait(stmt) || is_users_commit(stmt); }

/// Whether products may stay in flight into and out of this branch or loop, because the user waits for them all.
bool is_left_to_user(const Stmt& stmt, const InFlight& in_flight) {
  const auto is_compilers = [](const Stmt& inner) {
    return inner.is<Team, Jump>() || (inner.is<Gemm>() && !inner.as<Gemm>()->user_waits);
  };
  return stmt.is<If, For, While>() && in_flight.are_all_users() && !any_of(stmt, is_compilers) &&
         (contains<Gemm>(stmt) || any_of(stmt, is_users_wait));
}

Stmt through_branch(const Stmt& stmt, InFlight& in_flight, const Quirks& quirks) {
  If branch = *stmt.as<If>();
  InFlight otherwise = in_flight;
  branch.then = with_waits(branch.then, in_flight, quirks);
  branch.otherwise = with_waits(branch.otherwise, otherwise, quirks);
  in_flight.join(otherwise);
  return branch.then || branch.otherwise ? Stmt(std::move(branch), stmt.where()) : Stmt();
}

Stmt through_loop(const Stmt& stmt, InFlight& in_flight, const Quirks& quirks) {
  const Stmt before = in_flight.retire(0, stmt.where());
  const auto until_settled = [&](const Stmt& body) {
    while (true) {
      InFlight at_end = in_flight;
      Stmt placed = with_waits(body, at_end, quirks);
      if (!in_flight.join(at_end, stmt.as<For>())) return placed;
    }
  };
  const Stmt loop = map_fields(stmt, {.stmt = until_settled});
  in_flight.leave(stmt.as<For>());
  return block({before, loop});
}

/// Whether the producer could need the slot of `release` before `later` ends. It takes that slot again only on its
/// next pass over these statements, or for another use of the ring among them.
bool may_need(const Stmt& later, const Stmt& release) {
  if (const auto* step = later.as<RingStep>()) return step->barriers == release.as<RingStep>()->barriers;
  if (later.is<Gemm>()) return later.as<Gemm>()->user_waits;
  return any_of(later, [](const Stmt& inner) {
    return inner.is<RingStep, Jump>() || concerns_unit(inner) || traits_of(inner).waits_for > Peers::Warp;
  });
}

Stmt with_waits(const Stmt& body, InFlight& in_flight, const Quirks& quirks) {
  Stmts result;
  Stmts releases;  // Of slots that products in flight still read.
  const auto place = [&](const Stmt& wait, const Stmt& stmt) {
    result.push_back(wait);
    std::erase_if(releases, [&](const Stmt& release) {
      const bool is_free = !in_flight.holds_up(release, quirks);
      if (is_free) result.push_back(release);
      return is_free;
    });
    result.push_back(stmt);
  };
  const auto place_after_wait = [&](const Stmt& stmt) {
    const size_t pending = in_flight.size();
    const Stmt retirement = in_flight.retire_for(stmt, quirks);
    if (retirement && quirks.hoists_waits) result.push_back(hold_back(result, pending));
    place(retirement, stmt);
  };
  const auto release_all = [&] {
    for (const Stmt& release : std::exchange(releases, {})) place_after_wait(release);
  };
  for (const Stmt& stmt : statements_of(body)) {
    if (std::ranges::any_of(releases, [&](const Stmt& release) { return may_need(stmt, release); })) release_all();
    if (is_step(stmt, RingStep::Kind::Release) && in_flight.holds_up(stmt, quirks)) {
      releases.push_back(stmt);
    } else if (is_users_wait(stmt)) {
      // It may end an earlier run of a GEMM whose last run it leaves.
      const Stmt wait = in_flight.retire(stmt.as<Wait>()->pending, stmt.where());
      result.push_back(wait || in_flight.size() == 0 ? wait : stmt);
    } else if (is_users_commit(stmt)) {
      in_flight.commit();
      if (in_flight.size() > 0) result.push_back(stmt);
    } else if (is_asynchronous_gemm(stmt)) {
      place(in_flight.retire_for(stmt, quirks), stmt);
      result.emplace_back(Commit{Queue::Matrix}, stmt.where());
      in_flight.issue(stmt);
    } else if (is_left_to_user(stmt, in_flight)) {
      result.push_back((stmt.is<If>() ? through_branch : through_loop)(stmt, in_flight, quirks));
    } else if (any_of(stmt, concerns_unit) && !stmt.is<Gemm>()) {
      result.push_back(in_flight.retire(0, stmt.where()));
      const Stmt overlapped =
          stmt.is<For>() && any_of(stmt, is_asynchronous_gemm) ? overlap_iterations(stmt, quirks) : Stmt();
      const auto inside = [&](const Stmt& inner) { return with_all_waits(inner, quirks); };
      result.push_back(overlapped ? overlapped : map_fields(stmt, {.stmt = inside}));
    } else {
      place_after_wait(stmt);
    }
  }
  release_all();
  return block(result);
}

/// The shared buffers that the user's bulk stores read.
BufferSet stored_from(const Stmt& body) {
  BufferSet sources;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* copy = stmt.as<BulkCopy>(); copy && !copy->barrier) sources.insert(root(copy->from.buffer));
  });
  return sources;
}

/// The tensors that the user's bulk stores write and that the launch reads. A barrier must come after the wait.
std::vector<Buffer> read_back(const Stmt& body) {
  const BufferSet reads = effects_of(body).reads;
  BufferSet tensors;
  walk(body, [&](const Stmt& stmt) {
    const auto* copy = stmt.as<BulkCopy>();
    if (copy && !copy->barrier && reads.contains(root(copy->to.buffer))) tensors.insert(root(copy->to.buffer));
  });
  return {tensors.begin(), tensors.end()};
}

}  // namespace

Launch place_waits(Launch launch, const Context& context) {
  const BufferSet sources = stored_from(launch.body);
  const auto stores = [&](const Stmt& body) { return contains<BulkMove>(body) || !stored_from(body).empty(); };
  const bool any_stores = stores(launch.body);
  launch.body = rewrite_each<For>(launch.body, write_out);
  const std::vector<Buffer> results = read_back(launch.body);
  launch.body =
      rewrite_each<Wait>(with_all_waits(launch.body, context.target.quirks), [&](const Wait& wait, const Stmt& stmt) {
        if (wait.queue != Queue::Stores) return stmt;
        return any_stores
                   ? Stmt(Wait{wait.queue, wait.pending, {sources.begin(), sources.end()}, results}, stmt.where())
                   : Stmt();
      });
  if (!any_stores) {
    launch.body = rewrite_each<Commit>(launch.body, [](const Commit& commit, const Stmt& stmt) {
      return commit.queue == Queue::Stores ? Stmt() : stmt;
    });
    return launch;
  }
  // A team that has traded registers must not join the others again, so it waits inside.
  const Stmt drain(Wait{Queue::Stores}, launch.where);
  const Stmts parts = statements_of(launch.body);
  if (!std::ranges::all_of(parts, &Stmt::is<Team>)) {
    launch.body = block({launch.body, drain});
    return launch;
  }
  Stmts drained;
  for (const Stmt& team : parts)
    drained.push_back(stores(team) ? team.with(&Team::body, block({team.as<Team>()->body, drain})) : team);
  launch.body = block(drained);
  return launch;
}

}  // namespace tegula
