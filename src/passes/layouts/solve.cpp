// Spreads layouts from those that are fixed, and never revises a choice.
//
//   1. A loop follows a fixed fragment that it indexes with all its axes; a free fragment takes a fixed loop's image.
//   2. When nothing moves, the largest free loop gets a coalesced layout, and step 1 goes on.
#include "passes/layouts/solve.h"

#include <algorithm>

#include "ir/loops.h"
#include "passes/cost/trips.h"
#include "passes/shared/default_layout.h"

namespace tegula::layouts {
namespace {

using Kind = FragmentUse::Kind;
using Rank = std::tuple<int64_t, int, bool, bool>;

Loop describe(const Stmt& stmt, const Threads& team, const Stmts& enclosing) {
  const auto* parallel = stmt.as<Parallel>();
  Loop loop{stmt, team, parallel ? constant_extents(*parallel).value() : Shape{1}};
  loop.trips = trips(enclosing);
  if (!parallel) {
    loop.layout = Layout::replicated({1}, team.count).starting_at(team.first);
  } else if (parallel->layout) {
    loop.layout = parallel->layout->starting_at(team.first + parallel->layout->first_thread());
  }
  map_fragment_uses(parallel ? parallel->body : stmt, parallel ? parallel->axes : std::vector{Var("once")},
                    counters_of(enclosing), [&](const FragmentUse& use) {
                      loop.uses.push_back(use);
                      return use.access.element;
                    });
  std::stable_partition(loop.uses.begin(), loop.uses.end(),
                        [](const FragmentUse& use) { return use.kind == Kind::Write; });
  return loop;
}

bool has_use(const Loop& loop, Kind kind) { return std::ranges::count(loop.uses, kind, &FragmentUse::kind) > 0; }

class Solver {
 public:
  explicit Solver(Assignment& assignment) : loops_(assignment.loops), layouts_(assignment.fragments) {}

  /// Unless it `chooses`, it stops after step 1.
  void solve(bool chooses) {
    for (size_t index = 0; index < loops_.size(); ++index) {
      for (const FragmentUse& use : loops_[index].uses) users_[use.fragment()].insert(index);
      pending_.insert(index);
    }
    // The user's loops speak for a free fragment before any loop that only follows another.
    std::multimap<Rank, size_t, std::greater<>> free;
    for (size_t index = 0; index < loops_.size(); ++index) {
      if (loops_[index].layout) {
        propagate(index);
      } else {
        free.emplace(rank(loops_[index]), index);
      }
    }
    while (true) {
      // In sweeps through the program.
      for (size_t index = 0; !pending_.empty(); ++index) {
        const auto next = pending_.lower_bound(index);
        index = pending_.extract(next == pending_.end() ? pending_.begin() : next).value();
        propagate(index);
      }
      if (!chooses) return;
      auto largest = free.begin();
      while (largest != free.end() && (loops_[largest->second].layout || waits_for_partial(loops_[largest->second]))) {
        largest = loops_[largest->second].layout ? free.erase(largest) : std::next(largest);
      }
      if (largest != free.end()) {
        Loop& loop = loops_[largest->second];
        loop.layout = default_layout(*loop.stmt.as<Parallel>(), loop.team);
        pending_.insert(largest->second);
      } else if (!settle_a_fragment()) {
        return;
      }
    }
  }

 private:
  /// Large loops choose first; then those of small teams, those with a hint, and those that must coalesce.
  static Rank rank(const Loop& loop) {
    const auto is_global = [](const Buffer& buffer) { return buffer->scope == Scope::Global; };
    return {volume(loop.shape), -loop.team.count, loop.stmt.as<Parallel>()->coalesced_width > 0,
            std::ranges::any_of(buffers_in(loop.stmt), is_global)};
  }

  /// A partial fragment takes its layout from a loop that updates it, and the loop that fills it must follow.
  bool waits_for_partial(const Loop& loop) const {
    return std::ranges::any_of(loop.uses, [&](const FragmentUse& use) {
      return use.fragment()->partial && use.kind != Kind::Update && !layouts_.contains(use.fragment());
    });
  }

  void fix(const Buffer& fragment, const Layout& layout) {
    layouts_.emplace(fragment, layout);
    pending_.insert(users_.at(fragment).begin(), users_.at(fragment).end());
  }

  void propagate(size_t index) {
    Loop& loop = loops_[index];
    for (const FragmentUse& use : loop.uses) {
      const auto fixed = layouts_.find(use.fragment());
      if (!loop.is_parallel() || loop.layout.has_value() == (fixed != layouts_.end()) || !tried_.insert(&use).second)
        continue;
      if (loop.layout) {
        if (use.fragment()->partial && use.kind != Kind::Update) continue;
        const auto layout = image(*loop.layout, use.access);
        if (!layout || (use.fragment()->partial && !layout->has_digits())) continue;
        fix(use.fragment(), *layout);
      } else {
        const auto layout = preimage(fixed->second, loop.shape, use.access);
        if (!layout || !loop.team.contains(threads_of(*layout))) continue;
        if (!layout->has_digits() && has_use(loop, Kind::Update)) continue;
        loop.layout = layout;
        pending_.insert(index);
      }
    }
  }

  /// Gives a layout to one fragment that no loop covers. False if there is none.
  bool settle_a_fragment() {
    constexpr int64_t kMostReplicated = 64;
    for (; settled_ < loops_.size(); ++settled_) {
      const Loop& loop = loops_[settled_];
      for (const FragmentUse& use : loop.uses) {
        const Buffer& fragment = use.fragment();
        if (layouts_.contains(fragment)) continue;
        const Shape shape = constant_shape(fragment);
        const bool small = fragment->partial || volume(shape) <= kMostReplicated;
        fix(fragment, small ? everywhere(fragment, loop.team)
                            : Layout::coalesced(shape, loop.team.count, 1).starting_at(loop.team.first));
        return true;
      }
    }
    return false;
  }

  std::vector<Loop>& loops_;
  FragmentLayouts& layouts_;
  std::set<const FragmentUse*> tried_;
  std::map<Buffer, std::set<size_t>, BufferOrder> users_;  ///< Indices of `loops_`, as are the next two.
  std::set<size_t> pending_;                               ///< Those from which a layout may spread.
  size_t settled_ = 0;                                     ///< All fragments of those before it have layouts.
};

}  // namespace

Stmt map_loops(const Stmt& stmt, Threads team, Stmts enclosing, const LoopChange& change) {
  if (stmt.is<Parallel>() || (!stmt.is<Block>() && !is_collective(stmt))) return change(stmt, team, enclosing);
  if (const auto* node = stmt.as<Team>()) team = {node->first, node->count};
  if (stmt.is<For, While>()) enclosing.push_back(stmt);
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return map_loops(inner, team, enclosing, change); }});
}

Layout everywhere(const Buffer& fragment, const Threads& team) {
  return Layout::replicated(constant_shape(fragment), team.count).starting_at(team.first);
}

Assignment Assignment::of(const Launch& launch) {
  Assignment fixed;
  map_loops(launch.body, {0, launch.threads}, {}, [&](const Stmt& stmt, const Threads& team, const Stmts& enclosing) {
    fixed.loops.push_back(describe(stmt, team, enclosing));
    return stmt;
  });
  for (const Buffer& buffer : buffers_in(launch.body)) {
    if (buffer->layout) fixed.fragments.emplace(buffer, *buffer->layout);
  }
  return fixed;
}

Assignment spread(Assignment fixed) {
  Solver(fixed).solve(/*chooses=*/false);
  return fixed;
}

Assignment solve(Assignment fixed) {
  Solver(fixed).solve(/*chooses=*/true);
  return fixed;
}

}  // namespace tegula::layouts
