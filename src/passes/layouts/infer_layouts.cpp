// Gives every fragment and every parallel loop a layout, and never revises a choice.
//
//   1. The user's annotations and the matrix units' demands are fixed already.
//   2. A loop follows a fixed fragment that it indexes with all its axes; a free fragment takes the image of a fixed
//   loop.
//   3. When nothing moves, the largest free loop gets a coalesced layout, and step 2 goes on.
//   4. Where a thread then touches an element that it does not hold, the loop works on a copy in shared memory.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/layouts/conversion.h"
#include "passes/layouts/default_layout.h"
#include "passes/layouts/fragment_uses.h"
#include "passes/normalise/teams.h"
#include "passes/passes.h"

namespace tegula {
namespace {

using Kind = FragmentUse::Kind;
using Rank = std::tuple<int64_t, int, bool, bool>;

/// A Parallel, or a statement that each thread runs for itself: that is one iteration, replicated over the team.
struct Loop {
  Stmt stmt;
  Threads team;
  Shape shape;
  std::optional<Layout> layout;
  std::vector<FragmentUse> uses;  ///< Writes first.

  bool is_parallel() const { return stmt.is<Parallel>(); }
};

using LoopChange = std::function<Stmt(const Stmt&, const Threads&, const Stmts& enclosing)>;

/// Replaces every statement that is a Loop, in program order.
Stmt map_loops(const Stmt& stmt, Threads team, Stmts enclosing, const LoopChange& change) {
  if (stmt.is<Parallel>() || (!stmt.is<Block>() && !is_collective(stmt))) return change(stmt, team, enclosing);
  if (const auto* node = stmt.as<Team>()) team = {node->first, node->count};
  if (stmt.is<For>()) enclosing.push_back(stmt);
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return map_loops(inner, team, enclosing, change); }});
}

Loop describe(const Stmt& stmt, const Threads& team, const Stmts& enclosing) {
  const auto* parallel = stmt.as<Parallel>();
  Loop loop{stmt, team, parallel ? constant_extents(*parallel).value() : Shape{1}};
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

/// Whether an iteration may read what an earlier one of its thread left in a variable.
bool carries_variables(const Parallel& loop) {
  BufferSet fresh;
  walk(loop.body, [&](const Stmt& stmt) {
    if (stmt.is<Allocate>()) fresh.insert(stmt.as<Allocate>()->buffer);
  });
  const Effects whole = effects_of(loop.body);
  for (const Stmt& stmt : statements_of(loop.body)) {
    const auto is_carried = [&](const Buffer& read) {
      return read->scope == Scope::Local && whole.writes.contains(read) && !fresh.contains(read);
    };
    if (std::ranges::any_of(effects_of(stmt).reads, is_carried)) return true;
    if (const Buffer to = stmt.is<Store>() ? stmt.as<Store>()->to.buffer : nullptr; to && same(to->shape, Exprs{1}))
      fresh.insert(to);
  }
  return false;
}

class Inference {
 public:
  explicit Inference(const Launch& launch)
      : launch_(launch), on_thread_(Dependence::on_thread(launch)), liveness_(launch.body) {
    map_loops(launch.body, {0, launch.threads}, {}, [&](const Stmt& stmt, const Threads& team, const Stmts& enclosing) {
      loops_.push_back(describe(stmt, team, enclosing));
      return stmt;
    });
    for (const Buffer& buffer : buffers_in(launch.body)) {
      if (buffer->layout) layouts_.emplace(buffer, *buffer->layout);
    }
  }

  void solve() {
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

  /// The body, changed for the uses that a copy around their loop cannot serve. Null if there are none.
  Stmt mend_misfits(Report& report) const {
    BufferMap mended;
    for (const Loop& loop : loops_) {
      for (const FragmentUse& use : loop.uses) {
        const Buffer& fragment = use.fragment();
        const bool reachable = loop.team.contains(threads_of(layouts_.at(fragment)));
        if ((reachable && use.kind != Kind::Update) || mended.contains(fragment) || holds(loop, use)) continue;
        if (const Buffer other = relocated(loop, use, report)) {
          mended[fragment] = other;
        } else if (mended.empty()) {
          return lend(loop, fragment, report);
        }
      }
    }
    return mended.empty() ? Stmt() : replace_buffers(launch_.body, mended);
  }

  Stmt apply(const Context& context) const {
    auto next = loops_.begin();
    const Stmt body = map_loops(launch_.body, {0, launch_.threads}, {},
                                [&](const Stmt&, const Threads&, const Stmts&) { return convert(*next++, context); });
    BufferMap laid_out;
    for (const auto& entry : layouts_) {
      laid_out[entry.first] = changed(entry.first, [&](BufferNode& node) { node.layout = entry.second; });
    }
    return replace_buffers(body, laid_out);
  }

 private:
  static Layout everywhere(const Buffer& fragment, const Threads& team) {
    return Layout::replicated(constant_shape(fragment), team.count).starting_at(team.first);
  }

  /// A fragment of which the loop reaches every element, to take the place of one with no layout of the user's.
  static Buffer relocated(const Loop& loop, const FragmentUse& use, Report& report) {
    const Buffer& fragment = use.fragment();
    if (fragment->layout) return nullptr;
    if (use.kind == Kind::Update) {
      return changed(fragment, [&](BufferNode& node) { node.layout = everywhere(fragment, loop.team); });
    }
    if (fragment->partial) return nullptr;
    report.conversions.push_back(
        {fragment->where, fragment->name, "kept in shared memory", "several teams use it", storage_bytes(fragment)});
    return changed(fragment, [](BufferNode& node) { node.scope = Scope::Shared; });
  }

  Stmt lend(const Loop& loop, const Buffer& fragment, Report& report) const {
    // Teams that order themselves by phase barriers could deadlock on the barrier that lending needs.
    const size_t known = report.conversions.size();
    if (!fragment->partial && !contains<AwaitPhase>(launch_.body)) {
      Stmt body = lend_to_teams(launch_.body, fragment, report);
      if (report.conversions.size() > known) return body;
    }
    throw Error(loop.stmt.where(), "threads {} to {} use `{}`, which lies in the registers of other threads",
                loop.team.first, loop.team.first + loop.team.count - 1, fragment->name)
        .hint("give each team a fragment of its own, or pass the data through shared memory");
  }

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

  bool holds(const Loop& loop, const FragmentUse& use) const {
    // Where only some threads run a store, the other holders would miss it.
    const auto diverges = [&](const Stmt& stmt) { return on_thread_.steers(stmt); };
    if (use.kind == Kind::Write && !loop.is_parallel() && any_of(loop.stmt, diverges)) return false;
    return held_slot(loop.layout.value(), layouts_.at(use.fragment()), use.access, use.kind == Kind::Write, Var("slot"))
        .has_value();
  }

  /// The fragments that the loop cannot work on where they are.
  BufferSet out_of_reach(const Loop& loop) const {
    BufferSet moved;
    for (const FragmentUse& use : loop.uses) {
      if (!moved.contains(use.fragment()) && !holds(loop, use)) moved.insert(use.fragment());
    }
    if (!loop.is_parallel() || !loop.layout.value().is_replicated()) return moved;
    // Only the first copy of an iteration writes memory, so the others must not compute from what it writes.
    const Effects effects = effects_of(loop.stmt);
    const bool feeds_back = std::ranges::any_of(effects.reads, [&](const Buffer& read) {
      const bool in_memory = read->scope == Scope::Global || read->scope == Scope::Shared || moved.contains(read);
      return in_memory && effects.clobbers_in_place(read);
    });
    // Nor may copies that the user did not ask for count an iteration again in a variable.
    const Parallel& parallel = *loop.stmt.as<Parallel>();
    const auto outlives_loop = [&](const Buffer& written) {
      return written->scope == Scope::Local && liveness_.is_live_after(loop.stmt, written);
    };
    const bool must_run_once =
        feeds_back ||
        (!parallel.annotated && (carries_variables(parallel) || std::ranges::any_of(effects.writes, outlives_loop)));
    for (const FragmentUse& use : loop.uses) {
      if (must_run_once && use.kind == Kind::Write) moved.insert(use.fragment());
    }
    return moved;
  }

  Stmt convert(const Loop& loop, const Context& context) const {
    Stmt result = loop.is_parallel() ? loop.stmt.with(&Parallel::layout, loop.layout) : loop.stmt;
    std::vector<Conversion> conversions;
    for (const Buffer& fragment : out_of_reach(loop)) {
      Conversion& conversion = conversions.emplace_back(Conversion{fragment, layouts_.at(fragment)});
      for (const FragmentUse& use : loop.uses) {
        if (use.fragment() == fragment) conversion.elements.push_back(use.access.element);
      }
      conversion.loads = overwritten_by(loop.stmt) != fragment || reads_old_contents(loop.stmt, fragment);
      conversion.stores = effects_of(loop.stmt).writes.contains(fragment);
    }
    // Only the first can go in pieces, since it alone is next to the loop.
    std::ranges::stable_sort(conversions, std::greater(),
                             [](const Conversion& one) { return storage_bytes(one.fragment); });
    for (const Conversion& conversion : conversions) {
      const Converted converted = through_shared(result, conversion, context.most_scratch_bytes, loop.stmt.where());
      result = converted.stmt;
      context.report.conversions.push_back(
          {loop.stmt.where(), conversion.fragment->name, "through shared memory",
           text("threads touch elements here that other threads hold{}",
                converted.pieces > 1 ? text("; in {} pieces", converted.pieces) : ""),
           storage_bytes(conversion.fragment) * (conversion.loads && conversion.stores ? 2 : 1)});
    }
    return result;
  }

  const Launch& launch_;
  Dependence on_thread_;
  Liveness liveness_;
  std::vector<Loop> loops_;
  std::map<Buffer, Layout, BufferOrder> layouts_;
  std::set<const FragmentUse*> tried_;
  std::map<Buffer, std::set<size_t>, BufferOrder> users_;  ///< Indices of `loops_`, as are the next two.
  std::set<size_t> pending_;                               ///< Those from which a layout may spread.
  size_t settled_ = 0;                                     ///< All fragments of those before it have layouts.
};

}  // namespace

Launch infer_layouts(Launch launch, const Context& context) {
  while (true) {
    Inference inference(launch);
    inference.solve();
    const Stmt mended = inference.mend_misfits(context.report);
    launch.body = mended ? mended : inference.apply(context);
    if (!mended) return launch;
  }
}

}  // namespace tegula
