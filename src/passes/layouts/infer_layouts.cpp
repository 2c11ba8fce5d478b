// Gives every fragment and every parallel loop the layout that `cheapest` chooses. Where a thread then touches an
// element that it does not hold, the loop works on a copy in shared memory.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/layouts/conversion.h"
#include "passes/layouts/layouts.h"
#include "passes/layouts/search.h"
#include "passes/shared/teams.h"

namespace tegula {
namespace layouts {
namespace {

using Kind = FragmentUse::Kind;
/// Rewrites a launch to follow a complete assignment.
class Application {
 public:
  Application(const Launch& launch, const Reach& reach, const Assignment& chosen)
      : launch_(launch), reach_(reach), loops_(chosen.loops), layouts_(chosen.fragments) {}

  /// The body, changed for the uses that a copy around their loop cannot serve. Null if there are none.
  Stmt mend_misfits(Report& report) const {
    BufferMap mended;
    for (const Loop& loop : loops_) {
      for (const FragmentUse& use : loop.uses) {
        const Buffer& fragment = use.fragment();
        if (mended.contains(fragment) || !reach_.misfits(loop, use, layouts_)) continue;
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
    Hoisted hoisted;
    Stmt body =
        map_loops(launch_.body, {0, launch_.threads}, {}, [&](const Stmt&, const Threads&, const Stmts& enclosing) {
          return convert(*next++, enclosing, hoisted, context);
        });
    body = rewrite_each<For>(body, [&](const For& loop, const Stmt& stmt) {
      const auto found = hoisted.find(loop.variable.get());
      return found == hoisted.end() ? stmt : block({block(found->second), stmt});
    });
    BufferMap laid_out;
    for (const auto& entry : layouts_) {
      laid_out[entry.first] = changed(entry.first, [&](BufferNode& node) { node.layout = entry.second; });
    }
    return replace_buffers(body, laid_out);
  }

 private:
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
    if (!fragment->partial && !any_of(launch_.body, waits_for_team)) {
      Stmt body = lend_to_teams(launch_.body, fragment, report);
      if (report.conversions.size() > known) return body;
    }
    throw Error(loop.stmt.where(), "threads {} to {} use `{}`, which lies in the registers of other threads",
                loop.team.first, loop.team.first + loop.team.count - 1, fragment->name)
        .hint("give each team a fragment of its own, or pass the data through shared memory");
  }

  /// The transfers to shared memory that go before a For, by its variable.
  using Hoisted = std::map<const ExprNode*, Stmts>;

  /// The outermost of the loops around a read in which the fragment does not change; null if there is none.
  static const For* invariant_in(const Stmts& enclosing, const Buffer& fragment) {
    const For* outermost = nullptr;
    for (auto loop = enclosing.rbegin(); loop != enclosing.rend() && loop->is<For>(); ++loop) {
      const bool is_blocks = loop->as<For>()->kind == For::Kind::Blocks;
      if (is_blocks || contains<Team>(*loop) || effects_of(*loop).writes.contains(fragment)) break;
      outermost = loop->as<For>();
    }
    return outermost;
  }

  Stmt convert(const Loop& loop, const Stmts& enclosing, Hoisted& hoisted, const Context& context) const {
    Stmt result = loop.is_parallel() ? loop.stmt.with(&Parallel::layout, loop.layout) : loop.stmt;
    std::vector<Conversion> conversions;
    for (const Buffer& fragment : reach_.out_of_reach(loop, layouts_)) {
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
      // The copy would take shared memory throughout the outer loop.
      const bool has_room = !context.budget.is_short_for_rings() && !context.budget.is_short();
      const For* outer = has_room && !conversion.stores ? invariant_in(enclosing, conversion.fragment) : nullptr;
      const Converted converted =
          through_shared(result, conversion, context.budget.most_scratch_bytes(), loop.stmt.where());
      result = converted.stmt;
      if (outer && conversion.loads) {
        const Stmts steps = statements_of(result);
        hoisted[outer->variable.get()].push_back(steps.front());
        result = block({steps.begin() + 1, steps.end()});
      }
      context.report.conversions.push_back(
          {loop.stmt.where(), conversion.fragment->name, "through shared memory",
           text("threads touch elements here that other threads hold{}",
                converted.pieces > 1 ? text("; in {} pieces", converted.pieces) : ""),
           storage_bytes(conversion.fragment) * (conversion.loads && conversion.stores ? 2 : 1)});
    }
    return result;
  }

  const Launch& launch_;
  const Reach& reach_;
  const std::vector<Loop>& loops_;
  const FragmentLayouts& layouts_;
};

}  // namespace
}  // namespace layouts

Launch infer_layouts(Launch launch, const Context& context) {
  while (true) {
    const layouts::Reach reach(launch);
    std::vector<Report::Entry> choices;
    const layouts::Assignment chosen = layouts::cheapest(launch, reach, context, choices);
    const layouts::Application application(launch, reach, chosen);
    const Stmt mended = application.mend_misfits(context.report);
    launch.body = mended ? mended : application.apply(context);
    if (mended) continue;
    std::ranges::copy(choices, std::back_inserter(context.report.schedule));
    return launch;
  }
}

}  // namespace tegula
