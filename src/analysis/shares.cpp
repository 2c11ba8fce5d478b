#include "analysis/shares.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "analysis/folds.h"
#include "analysis/values.h"
#include "ir/loops.h"

namespace tegula {
namespace {

constexpr int64_t kLongestName = 256;

/// The variables that some Parallel sets, and that were made outside it.
BufferSet set_in_parallel(const Stmt& body) {
  BufferSet found;
  walk(body, [&](const Stmt& loop) {
    if (!loop.is<Parallel>()) return;
    BufferSet own;
    walk(loop, [&](const Stmt& stmt) {
      if (const auto* allocate = stmt.as<Allocate>()) own.insert(allocate->buffer);
      const auto* store = stmt.as<Store>();
      if (store && store->to.buffer->scope == Scope::Local && !own.contains(store->to.buffer))
        found.insert(store->to.buffer);
    });
  });
  return found;
}

/// Whether each Parallel that writes `local` only gathers into it.
bool is_only_gathered(const Stmt& body, const Buffer& local) {
  return !any_of(body, [&](const Stmt& loop) {
    return loop.is<Parallel>() && effects_of(loop).writes.contains(local) && !only_gathers(loop, local);
  });
}

/// The stores in parallel loops that gather into a variable which is not `kept`: running results, and flags.
std::unordered_set<const void*> gathering_stores(const Stmt& body, const BufferSet& variables, const BufferSet& kept) {
  std::unordered_set<const void*> found;
  walk(body, [&](const Stmt& loop) {
    if (!loop.is<Parallel>()) return;
    walk(loop, [&](const Stmt& stmt) {
      const auto* store = stmt.as<Store>();
      if (!store || !variables.contains(store->to.buffer) || kept.contains(store->to.buffer)) return;
      if (store->value.constant() || effects_of(stmt).reads.contains(store->to.buffer)) found.insert(stmt.id());
    });
  });
  return found;
}

/// Follows each value that a loop leaves in a variable to the statements that it reaches.
class ShareFinder {
 public:
  ShareFinder(const Launch& launch, const BufferSet& variables, const BufferSet& kept)
      : launch_(launch),
        on_thread_(Dependence::on_thread(launch)),
        once_whole_(Dependence::on_thread(launch, gathering_stores(launch.body, variables, kept))),
        flow_(launch.body, variables),
        meetings_(flow_.values.size()),
        readers_(flow_.values.size()) {
    index(launch.body, {.runs = boolean(true)});
    for (size_t value = 0; value < flow_.values.size(); ++value) {
      for (const size_t source : flow_.values[value].sources) meetings_[source].push_back(value);
    }
  }

  std::vector<Share> shares() const {
    std::vector<Share> found;
    for (size_t first = 0, end = 1; first < places_.size(); first = end++) {
      const Stmt& loop = places_[first].stmt;
      if (!loop.is<Parallel>()) continue;
      std::map<Buffer, std::vector<size_t>, BufferOrder> written;
      for (; end < places_.size() && places_[end].parallel.id() == loop.id(); ++end) {
        const auto value = flow_.steps[end].written;
        if (value && may_differ(places_[end])) written[flow_.values[*value].variable].push_back(*value);
      }
      for (const auto& [variable, values] : written) {
        if (const auto share = follow({loop, variable}, values, places_[first].loops)) found.push_back(*share);
      }
    }
    return found;
  }

 private:
  struct Place {
    Stmt stmt;
    Stmt parallel;
    int loops = 0;
    bool is_conditional = false;  ///< Within its Parallel.
    bool is_steered = false;      ///< Data that threads disagree on decides which of them get here.
    Expr runs;                    ///< The tests on the thread's index that it stands under.
  };

  void index(const Stmt& stmt, Place place) {
    const size_t step = places_.size();
    place.stmt = stmt;
    places_.push_back(place);
    for (const auto& [variable, value] : flow_.steps[step].reads) readers_[value].push_back(step);
    const auto note_user = [&](const Expr& node) {
      if (node->op == Op::Variable) users_[node.get()].push_back(step);
    };
    visit_fields(stmt, {.expr = [&](const Expr& expr) { walk(expr, note_user); }});
    if (const auto* let = stmt.as<Let>()) {
      if (const Expr value = spelled(let->value); value->size <= kLongestName) names_[let->variable.get()] = value;
    }
    const auto* branch = stmt.as<If>();
    const Expr test = branch ? spelled(branch->condition) : Expr();
    const bool picks_threads = branch && evaluate(test, {{launch_.thread, {0}}}, 1);
    place.is_steered = place.is_steered || (once_whole_.steers(stmt) && !picks_threads);
    place.is_conditional = place.is_conditional || (place.parallel && !stmt.is<Block>());
    place.loops += repeats(stmt) ? 1 : 0;
    if (stmt.is<Parallel>()) place.parallel = stmt;
    const Expr outer = place.runs;
    const auto enter = [&](const Stmt& inner) {
      if (picks_threads) place.runs = both(outer, inner.id() == branch->then.id() ? test : negation(test));
      index(inner, place);
    };
    visit_fields(stmt, {.stmt = enter});
  }

  static bool repeats(const Stmt& stmt) {
    return stmt.is<While>() || (stmt.is<For>() && !stmt.as<For>()->extent.is(1));
  }

  Expr spelled(const Expr& expr) const {
    return rewrite(expr, [&](const Expr& part) { return names_.contains(part.get()) ? names_.at(part.get()) : part; });
  }

  bool is_in_one_thread(const Place& place) const {
    const auto runs = evaluate(place.runs, all_points({launch_.thread}, {launch_.threads}), launch_.threads);
    return runs && std::ranges::count(*runs, 1) == 1;
  }

  bool may_differ(const Place& store) const {
    const Expr& value = store.stmt.as<Store>()->value;
    const auto is_used = [&](const Var& axis) { return uses(value, axis); };
    const auto is_defined = [&](const Stmt& stmt) { return stmt.is<Let>() && is_used(stmt.as<Let>()->variable); };
    return store.is_conditional || on_thread_.of(value) || any_of(store.parallel, is_defined) ||
           std::ranges::any_of(store.parallel.as<Parallel>()->axes, is_used);
  }

  /// A later Parallel takes the shares if it has one iteration for each thread, and hands on what that thread gathered.
  bool takes_each_share(const Place& use, const Share& share, int loops) const {
    const auto shape = constant_extents(*use.parallel.as<Parallel>());
    if (use.parallel.as<Parallel>()->layout && share.loop.as<Parallel>()->layout) return true;
    if (!shape || volume(*shape) > launch_.threads) return false;
    if (shape == constant_extents(*share.loop.as<Parallel>())) {
      return loops > use.loops || any_of(share.loop, repeats) || !effects_of(share.loop).reads.contains(share.variable);
    }
    const auto is_local = [](const Buffer& buffer) { return buffer->scope == Scope::Local; };
    return volume(*shape) == launch_.threads && std::ranges::all_of(effects_of(use.stmt).reads, is_local);
  }

  /// Whether the shares of all threads but one would be lost.
  bool takes_one_value(const Atomic& atomic, const Place& use) const {
    const auto differs = [&](const Expr& index) { return once_whole_.of(index); };
    return is_in_one_thread(use) ||
           (atomic.kind == Atomic::Kind::Store && !use.is_steered && std::ranges::none_of(atomic.at.indices, differs));
  }

  void judge(const Place& use, int loops, Share& share) const {
    const auto* store = use.stmt.as<Store>();
    if (use.parallel) {
      share.is_kept = share.is_kept || use.stmt.is<Shuffle>() || takes_each_share(use, share, loops);
      // A flag or a running result, which no choice of threads could hand to each iteration of another loop.
      const bool gathers = contains<If>(share.loop) || effects_of(share.loop).reads.contains(share.variable);
      if (gathers && !uses(use.parallel, launch_.thread)) share.needs_whole = use.stmt;
    } else if (store) {
      const auto differs = [&](const Expr& index) { return once_whole_.of(index); };
      const bool is_own = store->to.buffer->scope == Scope::Local || std::ranges::any_of(store->to.indices, differs);
      share.is_kept = share.is_kept || is_own || use.is_steered;
      share.needs_whole = use.stmt;
    } else if (const auto* atomic = use.stmt.as<Atomic>(); atomic && takes_one_value(*atomic, use)) {
      share.needs_whole = use.stmt;
    } else if (use.stmt.is<Shuffle, Atomic, Foreign>()) {
      share.is_kept = true;
    } else if (is_collective(use.stmt)) {
      share.needs_whole = use.stmt;
    }
  }

  /// Empty if nothing after the loop reads what it left.
  std::optional<Share> follow(Share share, std::vector<size_t> values, int loops) const {
    std::set<size_t> seen_values, seen_steps;
    std::vector<size_t> steps;
    bool is_read = false;
    while (!values.empty() || !steps.empty()) {
      if (!values.empty()) {
        const size_t value = values.back();
        values.pop_back();
        if (!seen_values.insert(value).second) continue;
        values.insert(values.end(), meetings_[value].begin(), meetings_[value].end());
        steps.insert(steps.end(), readers_[value].begin(), readers_[value].end());
        continue;
      }
      const size_t step = steps.back();
      steps.pop_back();
      const Place& use = places_[step];
      if (!seen_steps.insert(step).second || use.parallel.id() == share.loop.id()) continue;
      const auto written = flow_.steps[step].written;
      const Buffer to = written ? flow_.values[*written].variable : Buffer();
      if (to && (to == share.variable || same(to->shape, Exprs{1}))) {
        values.push_back(*written);
      } else if (const auto* let = use.stmt.as<Let>()) {
        const auto users = users_.find(let->variable.get());
        if (users != users_.end()) steps.insert(steps.end(), users->second.begin(), users->second.end());
      } else if (!use.parallel || !effects_of(use.parallel).writes.contains(share.variable)) {
        is_read = true;
        judge(use, loops, share);
      }
    }
    return is_read ? std::optional(share) : std::nullopt;
  }

  const Launch& launch_;
  Dependence on_thread_;
  Dependence once_whole_;  ///< What still differs between threads once their shares have been combined.
  VariableValues flow_;
  std::vector<Place> places_;                  ///< In the order of the flow's steps.
  std::vector<std::vector<size_t>> meetings_;  ///< For each value, those that it flows into,
  std::vector<std::vector<size_t>> readers_;   ///< and the steps that read it.
  std::unordered_map<const ExprNode*, std::vector<size_t>> users_;
  std::unordered_map<const ExprNode*, Expr> names_;
};

}  // namespace

std::vector<Share> shares_in(const Launch& launch) {
  const BufferSet set = launch.threads == 1 ? BufferSet() : set_in_parallel(launch.body);
  if (set.empty()) return {};
  BufferSet variables = plain_locals(launch.body);
  std::erase_if(variables, [&](const Buffer& local) {
    return !same(local->shape, Exprs{1}) && !(set.contains(local) && is_only_gathered(launch.body, local));
  });
  // A variable that stays apart for each thread may choose a place for another, which then stays apart too.
  for (BufferSet kept;;) {
    std::vector<Share> shares = ShareFinder(launch, variables, kept).shares();
    const size_t known = kept.size();
    for (const Share& share : shares) {
      if (share.is_kept) kept.insert(share.variable);
    }
    if (kept.size() == known) return shares;
  }
}

}  // namespace tegula
