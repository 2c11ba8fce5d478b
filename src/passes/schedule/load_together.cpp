// Makes the loads of shared tiles that are in no ring asynchronous too. All their bytes are then in flight at once, and
// pass through no registers. The wait stands before the first statement that needs them.
//
//   copy(Q, q); copy(K, k); clear(s); gemm(q, k, s)   =>   start Q; start K; clear(s); commit; wait; gemm(q, k, s)
//
// Runs after the rings are made, and leaves alone the loops that fill one: a wait there would drain the ring's loads.
#include <algorithm>

#include "analysis/effects.h"
#include "ir/traits.h"
#include "passes/schedule/schedule.h"
#include "passes/shared/in_place_calls.h"
#include "passes/shared/rings.h"

namespace tegula {
namespace {

class Starter {
 public:
  Starter(const Launch& launch, const Context& context)
      : context_(context),
        whole_(effects_of(launch.body)),
        overwritten_(overwritten_inputs(whole_, context)),
        on_thread_(Dependence::on_thread(launch)) {}

  Stmt visit(const Stmt& stmt, Facts facts, int threads) const {
    Stmts result;
    BufferSet in_flight;
    BufferSet sources;  // Those that the launch may overwrite.
    const auto wait = [&](const SourceLocation& where) {
      if (in_flight.empty()) return;
      const Wait all{.queue = Queue::Loads,
                     .reads = {sources.begin(), sources.end()},
                     .writes = {in_flight.begin(), in_flight.end()}};
      result.insert(result.end(), {{Commit{Queue::Loads}, where}, {all, where}});
      in_flight.clear();
      sources.clear();
    };
    for (const Stmt& current : statements_of(stmt)) {
      const bool starts = gains(current, facts, threads);
      const auto is_needed = [&](const Buffer& buffer) { return in_flight.contains(buffer); };
      const bool is_plain = starts || current.is<Let, Assume, Allocate, Store, Fill, Copy, Parallel>();
      if (!is_plain || any_of(current, orders_memory) || std::ranges::any_of(buffers_in(current), is_needed) ||
          overwrites(current, sources)) {
        wait(current.where());
      }
      if (starts) {
        Effects load = effects_of(current);
        std::erase_if(load.reads, [&](const Buffer& read) { return !overwritten_.contains(read); });
        in_flight.merge(load.writes);
        sources.merge(load.reads);
      }
      result.push_back(starts ? as_asynchronous(current) : inside(current, facts, threads));
      facts = facts.after(current);
    }
    wait(stmt.where());
    return block(result);
  }

 private:
  bool overwrites(const Stmt& stmt, const BufferSet& sources) const {
    return !sources.empty() && std::ranges::any_of(overwritten_inputs(effects_of(stmt), context_),
                                                   [&](const Buffer& input) { return sources.contains(input); });
  }

  bool gains(const Stmt& stmt, const Facts& facts, int threads) const {
    // A thread's few loads are all in flight at once anyway.
    constexpr int64_t kFewestCopies = 4;
    if (!is_plain_load(stmt) || stmt.is<Fill>()) return false;
    const auto may_change = [&](const Buffer& read) { return read->scope != Scope::Local && whole_.clobbers(read); };
    return asynchronous_bytes(stmt, facts) >= kFewestCopies * kVectorBytes * threads &&
           std::ranges::none_of(effects_of(stmt).reads, may_change);
  }

  Stmt inside(const Stmt& stmt, const Facts& facts, int threads) const {
    const auto* team = stmt.as<Team>();
    if (team ? team->role != Team::Role::Consumer : !stmt.is<For, While, If>() || on_thread_.steers(stmt)) return stmt;
    if (stmt.is<For, While>() && any_of(stmt, starts_loads)) return stmt;
    return map_children(stmt, facts, [&](const Stmt& inner, const Facts& known) {
      return visit(inner, known, team ? team->count : threads);
    });
  }

  const Context& context_;
  Effects whole_;
  BufferSet overwritten_;
  Dependence on_thread_;
};

}  // namespace

Launch load_together(Launch launch, const Context& context) {
  // One asynchronous copy anywhere makes ptxas pad every fence and phase barrier of the user's teams.
  if (any_of(launch.body, waits_for_team)) return launch;
  if (context.target.has(CopyInstruction::Asynchronous) && any_of(launch.body, is_plain_load))
    launch.body = Starter(launch, context).visit(launch.body, context.facts(launch), launch.threads);
  return launch;
}

}  // namespace tegula
