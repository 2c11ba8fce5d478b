// Gives each shared buffer its offset. Buffers whose lifetimes do not meet share memory; `place_barriers`, which comes
// next and sees the addresses, orders the hand-over. The pipeline checks that the total fits.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/shared/lift_barriers.h"
#include "passes/shared/load_queue.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

/// Inclusive, in statements counted in program order.
struct Lifetime {
  int64_t first = INT64_MAX;
  int64_t last = -1;

  void cover(const Lifetime& other) { *this = {std::min(first, other.first), std::max(last, other.last)}; }
  bool meets(const Lifetime& other) const { return first <= other.last && other.first <= last; }
};

constexpr Lifetime kAlways{0, INT64_MAX};

class Lifetimes {
 public:
  Lifetimes(const Stmt& body, int threads) {
    for (const Stmt& stmt : statements_of(body)) {
      visit(stmt, {0, threads});
      if (is_team_barrier(stmt)) barriers_.push_back(clock_);
    }
    for (const Buffer& buffer : still_filling_) of[buffer].last = clock_;
    const Liveness liveness(body);
    // Innermost loops come first, so a lifetime grows outwards.
    for (const auto& [loop, span] : loops_) {
      const bool new_block = loop.is<For>() && loop.as<For>()->kind == For::Kind::Blocks;
      for (auto& [buffer, life] : of) {
        if (!life.meets(span)) continue;
        const bool inside = life.first >= span.first && life.last <= span.last;
        if (!inside || (!new_block && liveness.reads_old_contents(loop, buffer))) life.cover(span);
      }
    }
    std::map<Threads, BufferSet> by_team;
    walk(body, [&](const Stmt& stmt) {
      const auto* team = stmt.as<Team>();
      for (const Buffer& buffer : team ? buffers_in(stmt) : BufferSet()) {
        if (of.contains(buffer) && of[buffer].last != kAlways.last) by_team[{team->first, team->count}].insert(buffer);
      }
    });
    for (auto& entry : by_team) {
      if (by_team.size() > 1) of_teams_.merge(entry.second);
    }
  }

  struct Use {
    Lifetime life;
    bool is_of_teams;
    const std::set<Threads>* users;
  };
  Use use_of(const Buffer& buffer) const { return {of.at(buffer), of_teams_.contains(buffer), &users_.at(buffer)}; }

  /// Teams run side by side, so program order says nothing about the buffers of different ones. With `teams_reuse`, it
  /// counts within one team, and across a barrier of the whole block.
  bool meet(const Use& a, const Use& b, bool teams_reuse) const {
    if (!a.is_of_teams && !b.is_of_teams) return a.life.meets(b.life);
    if (!teams_reuse) return true;
    const bool has_one_user = a.users->size() == 1 && *a.users == *b.users;
    return (has_one_user ? a.life : between_barriers(a.life)).meets(b.life);
  }

  std::map<Buffer, Lifetime, BufferOrder> of;

 private:
  Lifetime between_barriers(const Lifetime& life) const {
    const auto before = std::ranges::upper_bound(barriers_, life.first);
    const auto after = std::ranges::lower_bound(barriers_, life.last);
    return {before == barriers_.begin() ? kAlways.first : before[-1], after == barriers_.end() ? kAlways.last : *after};
  }

  void visit(const Stmt& stmt, Threads team) {
    if (const auto* inner = stmt.as<Team>()) team = {inner->first, inner->count};
    const int64_t start = ++clock_;
    const auto note = [&](const Buffer& buffer) {
      if (buffer->scope != Scope::Shared) return;
      const bool runs_on = stmt.is<TensorSpread>() || (stmt.is<Gemm>() && stmt.as<Gemm>()->signalled);
      const bool outlives =
          runs_on || !buffer->arrivals.empty() || stmt.is<BulkCopy, BulkMove, RingStep>() || contains<Send>(stmt);
      users_[root(buffer)].insert(team);
      of[root(buffer)].cover(outlives ? kAlways : Lifetime{start, start});
    };
    if (const auto* wait = stmt.as<Wait>(); wait && wait->queue == Queue::Loads && wait->pending == 0) {
      for (const Buffer& buffer : wait->writes) still_filling_.erase(root(buffer));
    }
    for (const Buffer& buffer : stmt.is<Parallel>() || starts_loads(stmt) ? filled_later(stmt) : BufferSet()) {
      if (!buffer->in_ring) still_filling_.insert(buffer);
    }
    if (stmt.is<Parallel>() || !stmt.is<Block, Team, If, For, While>()) {
      // A thread may be at any point of a parallel loop.
      for (const Buffer& buffer : buffers_in(stmt)) note(buffer);
      return;
    }
    for (const Access& access : own_accesses(stmt)) note(access.buffer);
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner, team); }});
    // So may it in a branch or a loop that threads take separately, where no barrier can stand.
    if (!stmt.is<Block>() && !is_collective(stmt)) {
      for (const Buffer& buffer : buffers_in(stmt)) note(buffer);
    }
    if (stmt.is<For, While>()) loops_.emplace_back(stmt, Lifetime{start, clock_});
  }

  int64_t clock_ = 0;
  std::vector<int64_t> barriers_;  ///< Those that the whole block passes exactly once.
  std::map<Buffer, std::set<Threads>, BufferOrder> users_;
  BufferSet of_teams_;
  BufferSet still_filling_;  ///< The user's asynchronous copies may be writing them.
  std::vector<std::pair<Stmt, Lifetime>> loops_;
};

Launch with_offsets(Launch launch, const Lifetimes& lifetimes, bool teams_reuse) {
  std::vector<Buffer> buffers;
  for (const auto& entry : lifetimes.of) buffers.push_back(entry.first);
  std::ranges::stable_sort(buffers, std::greater(), storage_bytes);

  BufferMap planned;
  struct Place {
    int64_t start, end;
    Lifetimes::Use use;
  };
  std::vector<Place> places;  // By their starts.
  for (const Buffer& buffer : buffers) {
    const int64_t bytes = storage_bytes(buffer);
    const int64_t alignment = bytes < Placement::kLineBytes ? Placement::kChunkBytes : buffer->placement.alignment();
    const Lifetimes::Use use = lifetimes.use_of(buffer);
    int64_t offset = 0;
    for (const Place& other : places) {
      if (offset + bytes <= other.start) break;
      if (lifetimes.meet(other.use, use, teams_reuse)) offset = std::max(offset, round_up(other.end, alignment));
    }
    places.insert(std::ranges::upper_bound(places, offset, {}, &Place::start), {offset, offset + bytes, use});
    planned[buffer] = changed(buffer, [&](BufferNode& node) { node.offset = offset; });
    launch.shared_bytes = std::max(launch.shared_bytes, offset + bytes);
  }
  launch.body = replace_buffers(launch.body, planned);
  return launch;
}

}  // namespace

Launch plan_memory(Launch launch, const Context& context) {
  const Lifetimes lifetimes(launch.body, launch.threads);
  // Reuse costs a team barriers that the user did not write, so it is only for a launch that would not fit.
  Launch apart = with_offsets(launch, lifetimes, false);
  return apart.shared_bytes <= context.target.shared_bytes ? apart : with_offsets(std::move(launch), lifetimes, true);
}

}  // namespace tegula
