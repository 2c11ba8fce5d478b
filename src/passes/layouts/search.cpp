// Chooses layouts by cost. `solve` spreads layouts from wherever it starts, so the search is over starting points.
//
//   1. Loops that free fragments connect form a group. Each group is chosen alone.
//   2. A seed fixes one loop or one fragment. The group is solved from there, and priced.
//   3. The best seed stays if it saves enough, and the search goes on from it for a few rounds.
//
// A group is solved a bounded number of times, so the work grows linearly with the kernel.
#include "passes/layouts/search.h"

#include <algorithm>
#include <numeric>

#include "passes/layouts/price.h"
#include "passes/shared/default_layout.h"

namespace tegula::layouts {
namespace {

constexpr int kRounds = 3;
constexpr size_t kSeededLoops = 4;
/// The part of its price that a seed must save, and the cycles, since the model is not exact.
constexpr double kLeastGain = 0.15;
constexpr double kLeastCycles = 8;

struct Seed {
  size_t loop = 0;
  Buffer fragment;  ///< If set, it gets the layout in place of the loop.
  Layout layout;

  Assignment planted_in(Assignment group) const {
    if (fragment) {
      group.fragments.emplace(fragment, layout);
    } else {
      group.loops[loop].layout = layout;
    }
    return group;
  }
};

/// The indices of the loops of each group that has a choice to make.
std::vector<std::vector<size_t>> find_groups(const Assignment& fixed) {
  std::vector<size_t> parents(fixed.loops.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto leader = [&](size_t index) {
    while (parents[index] != index) index = parents[index] = parents[parents[index]];
    return index;
  };
  std::map<Buffer, size_t, BufferOrder> first_users;
  for (size_t index = 0; index < parents.size(); ++index) {
    for (const FragmentUse& use : fixed.loops[index].uses) {
      if (fixed.fragments.contains(use.fragment())) continue;
      const size_t other = leader(first_users.try_emplace(use.fragment(), index).first->second);
      parents[leader(index)] = other;
    }
  }
  std::vector<std::vector<size_t>> groups(parents.size());
  for (size_t index = 0; index < parents.size(); ++index) groups[leader(index)].push_back(index);
  std::erase_if(groups, [](const std::vector<size_t>& group) { return group.empty(); });
  return groups;
}

/// Layouts in which `along` threads take neighbouring runs of `vector` elements on `axis`, and the other threads spread
/// over the other axes, except the one that is `kept` within each thread.
Layout tiled(const Loop& loop, int axis, int64_t vector, int64_t along, int kept) {
  Shape others = loop.shape;
  others[axis] = 1;
  if (kept >= 0) others[kept] = 1;
  const Layout rest = Layout::coalesced(others, static_cast<int>(loop.team.count / along), 1);
  Digits thread{{along, axis, vector}};
  Digits slot{{vector, axis, 1}, {ceil_divide(loop.shape[axis], along * vector), axis, along * vector}};
  if (kept >= 0) slot.push_back({loop.shape[kept], kept, 1});
  std::ranges::copy(rest.thread_digits(), std::back_inserter(thread));
  std::ranges::copy(rest.slot_digits(), std::back_inserter(slot));
  return {loop.shape, thread, slot, loop.team.first};
}

/// The layouts worth trying for a loop: those that leave few threads idle, with wide vectors first.
std::vector<Layout> proposals(const Loop& loop) {
  const Parallel& parallel = *loop.stmt.as<Parallel>();
  const Layout usual = default_layout(parallel, loop.team);
  std::vector<Layout> layouts{usual};
  const int axis = sweep_axis(parallel);
  const int64_t extent = loop.shape[axis];
  const int64_t most_slots = std::max<int64_t>(2 * usual.slots(), 8);
  for (int64_t vector = kVectorBytes; vector >= 1; vector /= 2) {
    if (extent % vector != 0) continue;
    for (int64_t along = loop.team.count; along >= 1; --along) {
      if (loop.team.count % along != 0 || along >= 2 * (extent / vector)) continue;
      for (int kept = -1; kept < std::ssize(loop.shape); ++kept) {
        if (kept == axis || (kept >= 0 && loop.shape[kept] == 1)) continue;
        const Layout layout = tiled(loop, axis, vector, along, kept);
        if (layout.slots() <= most_slots && std::ranges::count(layouts, layout) == 0) layouts.push_back(layout);
      }
    }
  }
  return layouts;
}

class Search {
 public:
  Search(Assignment group, Pricer& pricer)
      : start_(std::move(group)), pricer_(pricer), best_(solve(start_)), first_(pricer.of(best_)), price_(first_) {}

  /// `forced` counts the first assignment as 1, and then the seeds.
  Assignment run(int forced, std::vector<Report::Entry>& choices) {
    for (int round = 0; round < (forced == 0 ? kRounds : 1) && forced != 1 && first_.fits; ++round) {
      if (forced == 0 && !saves_enough(price_.least)) break;
      std::vector<Seed> seeds = find_seeds();
      if (forced != 0 && !seeds.empty()) seeds = {seeds[(forced - 2) % seeds.size()]};
      if (!try_seeds(seeds, forced != 0)) break;
    }
    if (!kept_.empty()) {
      const Seed& seed = kept_.front();
      choices.push_back({start_.loops[seed.loop].stmt.where(), seed.fragment ? seed.fragment->name : "layouts",
                         text("start from {}", to_string(seed.layout)),
                         text("{:.0f} cycles predicted, against {:.0f} from the largest loop; {} tried", price_.cycles,
                              first_.cycles, tried_)});
    }
    return best_;
  }

 private:
  bool saves_enough(double cycles) const {
    return price_.cycles - cycles > std::max(kLeastGain * price_.cycles, kLeastCycles);
  }

  bool try_seeds(const std::vector<Seed>& seeds, bool takes_any) {
    const Seed* winner = nullptr;
    Assignment solved;
    Price least;
    for (const Seed& seed : seeds) {
      Assignment candidate = solve(seed.planted_in(start_));
      Price price = pricer_.of(candidate);
      ++tried_;
      if (!price.fits || !(takes_any || saves_enough(price.cycles)) || (winner && price.cycles >= least.cycles))
        continue;
      winner = &seed;
      solved = std::move(candidate);
      least = std::move(price);
    }
    if (!winner) return false;
    // A loop's layout is spread only at the next solve, so that a later round may still fix a fragment of it first.
    start_ = winner->planted_in(std::move(start_));
    kept_.push_back(*winner);
    best_ = std::move(solved);
    price_ = std::move(least);
    return true;
  }

  /// The free loops that cost most, without those that are like a costlier one.
  std::vector<size_t> loops_to_seed() {
    const Assignment settled = spread(start_);
    std::vector<std::pair<double, size_t>> free;
    for (size_t index = 0; index < settled.loops.size(); ++index) {
      const Loop& loop = best_.loops[index];
      const auto fills_partial = [](const FragmentUse& use) {
        return use.fragment()->partial && use.kind != FragmentUse::Kind::Update;
      };
      if (settled.loops[index].layout || std::ranges::any_of(loop.uses, fills_partial)) continue;
      free.emplace_back(-pricer_.of_work(loop, loop.layout.value()).cycles * static_cast<double>(loop.trips), index);
    }
    std::ranges::sort(free);
    std::vector<size_t> chosen;
    const auto kind = [&](size_t index) {
      return std::pair(start_.loops[index].shape, sweep_axis(*start_.loops[index].stmt.as<Parallel>()));
    };
    for (size_t rank = 0; rank < free.size() && chosen.size() < kSeededLoops; ++rank) {
      if (std::ranges::count(chosen, kind(free[rank].second), kind) == 0) chosen.push_back(free[rank].second);
    }
    return chosen;
  }

  std::vector<Seed> find_seeds() {
    constexpr int64_t kMostReplicated = 64;
    constexpr size_t kMostFragments = 8;
    constexpr int64_t kLoopSolves = 1200;
    std::vector<Seed> seeds;
    for (size_t index = 0; index < start_.loops.size() && seeds.size() < kMostFragments; ++index) {
      for (const FragmentUse& use : start_.loops[index].uses) {
        const Buffer& fragment = use.fragment();
        if (price_.moved.contains(fragment) && !start_.fragments.contains(fragment) && !fragment->partial &&
            volume(constant_shape(fragment)) <= kMostReplicated &&
            std::ranges::count(seeds, fragment, &Seed::fragment) == 0) {
          seeds.push_back({index, fragment, everywhere(fragment, start_.loops[index].team)});
        }
      }
    }
    // The loops take turns, so that each has its likeliest layouts tried even where a large group allows few solves.
    const size_t most = seeds.size() + std::clamp<int64_t>(kLoopSolves / std::ssize(start_.loops), 12, 48);
    std::vector<std::pair<size_t, std::vector<Layout>>> offers;
    for (const size_t index : loops_to_seed()) offers.emplace_back(index, ranked_proposals(start_.loops[index]));
    for (size_t turn = 0; turn < most; ++turn) {
      for (const auto& [index, layouts] : offers) {
        if (turn < layouts.size() && seeds.size() < most) seeds.push_back({index, nullptr, layouts[turn]});
      }
    }
    return seeds;
  }

  /// After the default layout, those under which the loop itself is cheapest.
  std::vector<Layout> ranked_proposals(const Loop& loop) {
    std::vector<Layout> layouts = proposals(loop);
    std::stable_sort(layouts.begin() + 1, layouts.end(), [&](const Layout& a, const Layout& b) {
      return pricer_.of_work(loop, a).cycles < pricer_.of_work(loop, b).cycles;
    });
    return layouts;
  }

  Assignment start_;
  Pricer& pricer_;
  Assignment best_;
  Price first_;
  Price price_;
  std::vector<Seed> kept_;
  int tried_ = 1;
};

}  // namespace

Assignment cheapest(const Launch& launch, const Reach& reach, const Context& context,
                    std::vector<Report::Entry>& choices) {
  Assignment all = spread(Assignment::of(launch));
  Pricer pricer(launch, reach, context);
  for (const std::vector<size_t>& members : find_groups(all)) {
    Assignment group;
    bool has_choice = false;
    bool is_decided = false;
    for (const size_t index : members) {
      const Loop& loop = group.loops.emplace_back(all.loops[index]);
      has_choice = has_choice || !loop.layout;
      // A program that shows its threads may rely on iteration i running in thread i, as under the default layout.
      if (!loop.layout)
        is_decided = is_decided || loop.stmt.as<Parallel>()->coalesced_width > 0 || reach.shows_threads(loop);
      for (const FragmentUse& use : loop.uses) {
        if (const auto fixed = all.fragments.find(use.fragment()); fixed != all.fragments.end())
          group.fragments.insert(*fixed);
      }
    }
    group = has_choice && !is_decided ? Search(std::move(group), pricer).run(context.program.options.layouts, choices)
                                      : solve(std::move(group));
    for (size_t member = 0; member < members.size(); ++member)
      all.loops[members[member]].layout = group.loops[member].layout;
    all.fragments.merge(group.fragments);
  }
  return all;
}

}  // namespace tegula::layouts
