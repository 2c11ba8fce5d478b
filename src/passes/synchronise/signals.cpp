#include "passes/synchronise/signals.h"

#include "ir/traits.h"

namespace tegula {
namespace {

bool polls(const Atomic& atomic) {
  return atomic.kind == Atomic::Kind::Load ||
         (atomic.previous && atomic.order != MemoryOrder::Relaxed && atomic.order != MemoryOrder::Release);
}

struct SignalSearch {
  const Dependence& on_thread;
  Signals found;

  void visit(const Stmt& stmt, bool apart, bool in_while) {
    const auto await = [&](int64_t channel) {
      found.awaited.insert(channel);
      if (apart) found.awaited_apart.insert(channel);
    };
    const auto send = [&](const Element& place) { found.sent.insert(root(place.buffer)->id); };
    if (const auto* wait = stmt.as<AwaitPhase>()) {
      await(root(wait->barrier.buffer)->id);
    } else if (stmt.is<Barrier>() && signals_team(stmt)) {
      const int64_t channel = int64_t{INT32_MIN} + stmt.as<Barrier>()->key;  // No buffer has a negative id.
      found.sent.insert(channel);
      if (waits_for_team(stmt)) await(channel);
    } else if (const auto* arrival = stmt.as<Arrive>()) {
      send(arrival->barrier);
    } else if (const auto* copy = stmt.as<BulkCopy>(); copy && copy->barrier) {
      send(*copy->barrier);
    } else if (const auto* atomic = stmt.as<Atomic>()) {
      if (in_while && polls(*atomic)) return await(root(atomic->at.buffer)->id);
      if (atomic->kind != Atomic::Kind::Load) send(atomic->at);
    }
    const bool divides = apart || stmt.is<Team>() || on_thread.steers(stmt);
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner, divides, in_while || stmt.is<While>()); }});
  }
};

}  // namespace

Signals signals_in(const Stmt& stmt, const Dependence& on_thread) {
  SignalSearch search{on_thread};
  search.visit(stmt, false, false);
  return search.found;
}

bool takes_part_in_signal(const Stmt& stmt) {
  const auto* atomic = stmt.as<Atomic>();
  return stmt.is<RingStep>() || signals_team(stmt) || awaits_signal(stmt) ||
         (atomic && atomic->order != MemoryOrder::Relaxed);
}

bool awaits_signal(const Stmt& stmt) {
  const auto* loop = stmt.as<While>();
  if (!loop) return stmt.is<AwaitPhase>() || waits_for_team(stmt);
  return std::ranges::any_of(statements_of(loop->body),
                             [](const Stmt& inner) { return inner.is<Atomic>() && polls(*inner.as<Atomic>()); });
}

}  // namespace tegula
