// Puts a barrier between any two accesses that different threads of a team may make to the same memory, if one writes.
//
// Each statement is summed up by the accesses that can happen before its first barrier and after its last. A barrier
// goes in front of a statement whose first accesses conflict with those still open, so it stands outside a loop when
// it can. It is only a warp's if no two warps can meet. Control flow that threads take separately gets its barriers
// like any other, and those are then lifted out of it. Global memory is ordered for tile operations, and for a store
// that all threads make alike: between statements that each thread runs for itself, that is the user's job.
#include <algorithm>

#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/shared/lift_barriers.h"
#include "passes/synchronise/fences.h"
#include "passes/synchronise/signals.h"
#include "passes/synchronise/synchronise.h"
#include "passes/synchronise/touches.h"

namespace tegula {
namespace {

/// Each access is held against all that are open, so past this many they are merged, which can only add barriers.
constexpr size_t kMostExactTouches = 128;

struct Summary {
  Stmt stmt;
  Touches first;              ///< May come before any barrier.
  Touches last;               ///< May come after every barrier.
  bool open = true;           ///< Control may pass through without meeting a barrier of the team,
  bool warp_open = true;      ///< or of the warp.
  bool may_deadlock = false;  ///< So may a barrier of the team in front of it or in it; see Surroundings.
  bool signals = false;       ///< It sends or awaits one.
};

/// A scene, with the signals around it. If some threads wait for one that others send later, a barrier of the whole
/// team between the two would hold both for ever.
struct Surroundings {
  Scene scene;
  Channels awaited_before;
  Channels sent_after;
  bool orders_itself = false;  ///< Inside a branch or loop whose threads wait for each other's signals.

  Surroundings in(const Scene& inside) const { return {inside, awaited_before, sent_after, orders_itself}; }
};

/// The barrier that two sets of accesses need between them.
struct Meeting {
  Reach reach = Reach::Thread;
  Threads team;
  std::optional<std::pair<Touch, Touch>> cause;
};

int64_t count_barriers(const Stmt& stmt) {
  int64_t count = 0;
  walk(stmt, [&](const Stmt& inner) { count += inner.is<Barrier>(); });
  return count;
}

bool are_side_by_side(const Threads& a, const Threads& b) { return !a.contains(b) && !b.contains(a); }

bool start_together(const Stmt& first, const Stmt& second) {
  const auto *a = first.as<Team>(), *b = second.as<Team>();
  return a && b && are_side_by_side({a->first, a->count}, {b->first, b->count});
}

void pass_signal(Touches& touches) {
  for (Touch& touch : touches) touch.behind_signal = true;
}

void pass_warp_barrier(Touches& touches) {
  for (Touch& touch : touches) touch.behind_warp_barrier = true;
}

class Placer {
 public:
  Placer(const Launch& launch, const Context& context)
      : launch_(launch), target_(context.target), touches_(launch, context), on_thread_(touches_.on_thread()) {
    any_waits_ = !signals_in(launch.body, on_thread_).awaited.empty();
    if (any_waits_) find_signalling_teams(launch.body, Scene::of({0, launch.threads}, Facts()));
  }

  Summary place(const Stmt& body, const Surroundings& around) {
    return sequence(summarise_each(body, around), {}, around.scene);
  }

 private:
  void find_signalling_teams(const Stmt& stmt, const Scene& scene) {
    if (takes_part_in_signal(stmt)) signalling_teams_.insert(scene.range());
    if (stmt.is<Parallel>()) return;
    touches_.map_inside(stmt, scene, [&](const Stmt& inner, const Scene& inside) {
      find_signalling_teams(inner, inside);
      return inner;
    });
  }

  /// Whether threads of `team` send or await signals in code that `other` does not share.
  bool signals_apart_from(const Threads& team, const Threads& other) const {
    return std::ranges::any_of(signalling_teams_, [&](const Threads& some) {
      return some.first < team.first + team.count && team.first < some.first + some.count && !some.contains(other);
    });
  }

  std::vector<Summary> summarise_each(const Stmt& body, Surroundings around) {
    const Stmts statements = statements_of(body);
    std::vector<Signals> signals(statements.size());
    std::vector<Channels> sent_from(statements.size() + 1, around.sent_after);
    for (size_t index = statements.size(); any_waits_ && index-- > 0;) {
      signals[index] = signals_in(statements[index], on_thread_);
      sent_from[index] = sent_from[index + 1];
      sent_from[index].insert(signals[index].sent.begin(), signals[index].sent.end());
    }
    std::vector<Summary> parts;
    size_t last_safe = 0;
    for (size_t index = 0; index < statements.size(); ++index) {
      const Stmt& stmt = statements[index];
      around.sent_after = sent_from[index + 1];
      Summary& part = parts.emplace_back(summarise(stmt, around));
      part.signals = any_waits_ && any_of(stmt, takes_part_in_signal);
      part.may_deadlock = meet(around.awaited_before, sent_from[index]);
      // Teams that run side by side wait for earlier code together, before the first of them starts.
      if (!part.may_deadlock && !(index > 0 && start_together(statements[index - 1], stmt))) last_safe = index;
      if (last_safe != index && stmt.is<Team>()) append(parts[last_safe].first, part.first);
      around.awaited_before.merge(signals[index].awaited_apart);
      // Once the whole team has met, none of its threads still waits for an earlier signal.
      if (stmt.is<Barrier>() && !part.open && !signals_team(stmt) && !around.scene.apart) around.awaited_before.clear();
      around.scene.facts = around.scene.facts.after(stmt);
    }
    return parts;
  }

  /// Teams that signal each other order themselves. A common barrier would end their overlap, or deadlock.
  bool is_left_to_signals(const Touch& a, const Touch& b, const Summary& part) const {
    if (!a.behind_signal && !part.signals && !part.may_deadlock) return false;
    const Threads& first = part.may_deadlock ? a.threads : a.team;
    const Threads& second = part.may_deadlock ? b.threads : b.team;
    return are_side_by_side(first, second) && signals_apart_from(first, second) && signals_apart_from(second, first);
  }

  Meeting who_meets(const Touches& earlier, const Summary& part, const Scene& scene) const {
    // A warp's barrier may be met by one warp of the language alone, also where the device's are wider.
    const int warp = std::min(target_.warp_size, kLanes);
    const Threads& team = scene.team;
    const bool has_warps = warp == kLanes && team.count > warp && team.first % warp == 0 &&
                           (team.count % warp == 0 || team.first + team.count == launch_.threads);
    Meeting meeting;
    for (const Touch& a : earlier) {
      for (const Touch& b : part.first) {
        if (is_left_to_signals(a, b, part)) continue;
        // The places of a scatter must differ between threads in any one round, so no order among rounds would help.
        if (scene.apart && a.scatters && a.scatters == b.scatters) continue;
        const Reach reach = conflict(a, b, warp);
        if (reach == Reach::Thread) continue;
        const Threads who =
            a.team == b.team && (meeting.reach == Reach::Thread || meeting.team == a.team) ? a.team : team;
        const bool by_warp = reach == Reach::Warp && has_warps && who == team && meeting.reach != Reach::Team &&
                             a.buffer->scope == Scope::Shared;
        meeting = {by_warp ? Reach::Warp : Reach::Team, who, {{a, b}}};
        if (!by_warp && who == team) return meeting;
      }
    }
    return meeting;
  }

  [[noreturn]] static void refuse(const std::pair<Touch, Touch>& cause) {
    const auto& [earlier, later] = cause;
    throw Error(later.where,
                "`{}` needs a barrier between its use at {} and this one, but none can stand here: some threads are "
                "waiting for a signal that others send only later",
                root(later.buffer)->name, earlier.where.brief())
        .hint(
            "put the threads that share it in one T.ws or range of whole warps, or order them with a T.alloc_barrier");
  }

  /// `open` are the accesses that may precede the sequence with no barrier between.
  Summary sequence(const std::vector<Summary>& parts, Touches open, const Scene& scene) {
    Summary result;
    Stmts body;
    const auto pass = [&](bool team_stays_open, bool warp_stays_open) {
      if (!team_stays_open) {
        open.clear();
        result.last.clear();
        result.open = false;
      } else if (!warp_stays_open) {
        pass_warp_barrier(open);
        pass_warp_barrier(result.last);
        result.warp_open = false;
      }
    };
    size_t coarse = 0;
    for (const Summary& part : parts) {
      if (open.size() > coarse + kMostExactTouches) {
        open = coarsened(open);
        coarse = open.size();
      }
      const SourceLocation& where = part.stmt.where();
      const Meeting meeting = who_meets(open, part, scene);
      if (meeting.reach == Reach::Warp) {
        body.emplace_back(Barrier{Barrier::Span::Warp}, where);
        pass(true, false);
      } else if (meeting.reach == Reach::Team && meeting.team == scene.team) {
        const auto& [a, b] = *(latest_cause_ = meeting.cause);
        if (part.may_deadlock && are_side_by_side(a.team, b.team)) refuse(*meeting.cause);
        body.emplace_back(Barrier{}, where);
        pass(false, false);
      } else if (meeting.reach == Reach::Team) {
        body.emplace_back(Team{meeting.team.first, meeting.team.count, {Barrier{}, where}}, where);
      }
      body.push_back(part.stmt);
      if (result.open) {
        Touches first = part.first;
        if (!result.warp_open) pass_warp_barrier(first);
        append(result.first, first);
      }
      pass(part.open, part.warp_open);
      append(open, part.last);
      append(result.last, part.last);
      if (part.signals) {
        pass_signal(open);
        pass_signal(result.last);
      }
    }
    result.stmt = block(body);
    return result;
  }

  Summary summarise(const Stmt& stmt, const Surroundings& around) {
    if (const auto* barrier = stmt.as<Barrier>(); barrier && !signals_team(stmt)) {
      const bool is_warps = barrier->span == Barrier::Span::Warp;
      return {.stmt = stmt, .open = is_warps || !barrier->waits, .warp_open = !is_warps};
    }
    if (around.orders_itself && awaits_signal(stmt)) return {.stmt = stmt, .open = false};
    if (touches_.is_steered(stmt) && !around.scene.apart) return summarise_apart(stmt, around);
    if (stmt.is<If, For, While>() && !starts_loads(stmt)) return summarise_control(stmt, around);
    const Touches touches = touches_.all(stmt, around.scene);
    if (!stmt.is<Team>()) return {stmt, touches, touches};
    const auto place_inside = [&](const Stmt& body, const Scene& inside) {
      return place(body, {.scene = inside, .sent_after = around.sent_after}).stmt;
    };
    return {touches_.map_inside(stmt, around.scene, place_inside), touches, touches};
  }

  Summary summarise_control(const Stmt& stmt, const Surroundings& around) {
    return stmt.is<If>() ? summarise_branch(stmt, around) : summarise_loop(stmt, around);
  }

  /// The outermost branch or loop that threads take separately.
  Summary summarise_apart(const Stmt& stmt, Surroundings around) {
    const Signals signals = any_waits_ ? signals_in(stmt, on_thread_) : Signals();
    around.orders_itself = meet(signals.awaited, signals.sent);
    Summary summary = summarise_control(stmt, around);
    if (around.orders_itself) {
      const Touches touches = touches_.all(stmt, around.scene);
      summary = {summary.stmt, touches, touches};
    }
    if (count_barriers(summary.stmt) == count_barriers(stmt)) return summary;
    const bool holds_up_signal = around.orders_itself || meet(around.awaited_before, signals.sent) ||
                                 meet(around.awaited_before, around.sent_after) ||
                                 meet(signals.awaited, around.sent_after);
    if (holds_up_signal && any_of(summary.stmt, is_team_barrier)) return summarise_in_teams(stmt, around);
    summary.stmt = lift_barriers(summary.stmt, launch_, around.scene.team, on_thread_, true);
    return summary;
  }

  /// A branch whose barriers must leave the other threads alone: each side is given to the warps that may take it.
  Summary summarise_in_teams(const Stmt& stmt, const Surroundings& around) {
    const auto cause = latest_cause_.value();
    const auto* branch = stmt.as<If>();
    if (!branch || jumps_out(stmt) || (branch->otherwise && branch->condition->reads_memory)) refuse(cause);
    Stmts teams;
    for (const bool taken : {true, false}) {
      const Expr condition = taken ? branch->condition : negation(branch->condition);
      const Stmt side = when(condition, taken ? branch->then : branch->otherwise);
      const ThreadList threads = narrowed(around.scene.active, launch_.thread, condition);
      if (!side || threads->empty()) continue;
      const int warp = target_.warp_size;
      const auto first = static_cast<int>(threads->front() / warp * warp);
      const Threads warps{first, static_cast<int>(round_up(threads->back() + 1, warp)) - first};
      if (warps == around.scene.team || !around.scene.team.contains(warps)) refuse(cause);
      touches_.count_as_steered(side);
      const Surroundings inside{.scene = Scene::of(warps, around.scene.facts)};
      teams.emplace_back(Team{warps.first, warps.count, place(side, inside).stmt}, stmt.where());
    }
    const Touches touches = touches_.all(stmt, around.scene);
    return {block(teams), touches, touches};
  }

  /// Where threads take the sides separately, the first side runs before the second.
  Summary summarise_branch(const Stmt& stmt, const Surroundings& around) {
    const If& branch = *stmt.as<If>();
    const bool in_turn = touches_.is_steered(stmt) && !around.orders_itself;
    const Touches condition = touches_.own(stmt, around.scene);
    Summary result{.first = condition, .open = in_turn || !branch.otherwise || !branch.then};
    result.stmt = touches_.map_inside(stmt, around.scene, [&](const Stmt& side, const Scene& inside) {
      Touches before = in_turn ? result.last : Touches();
      if (!in_turn || result.open) append(before, condition);
      const Summary taken = sequence(summarise_each(side, around.in(inside)), before, inside);
      if (!in_turn || result.open) append(result.first, taken.first);
      if (in_turn && !taken.open) result.last.clear();
      append(result.last, taken.last);
      result.open = in_turn ? result.open && taken.open : result.open || taken.open;
      return taken.stmt;
    });
    if (result.open) append(result.last, condition);
    return result;
  }

  Summary summarise_loop(const Stmt& stmt, const Surroundings& around) {
    const auto* counted = stmt.as<For>();
    const Touches condition = touches_.own(stmt, around.scene);
    const auto count_bare = [](const Touches& touches) {
      return std::ranges::count(touches, false, &Touch::behind_warp_barrier);
    };
    Summary result;
    const Stmt rebuilt = touches_.map_inside(stmt, around.scene, [&](const Stmt& body, const Scene& inside) {
      std::vector<Summary> parts = summarise_each(body, around.in(inside));
      const bool jumps = jumps_out(body);
      Touches carried = jumps ? touches_.all(body, inside) : sequence(parts, condition, inside).last;
      if (std::ranges::any_of(parts, &Summary::signals)) pass_signal(carried);
      if (!condition.empty()) {
        // The condition is read again after the body, also by a thread that has run `continue`.
        parts.push_back({.first = condition});
        if (const Meeting meeting = jumps ? who_meets(carried, parts.back(), inside) : Meeting(); meeting.cause) {
          latest_cause_ = meeting.cause;
          add_barriers_before_jumps(parts);
        }
      }
      // A barrier for what is carried in can replace a later one, which leaves more to be carried out.
      size_t most = carried.size();
      for (auto most_bare = count_bare(carried);; append(carried, result.last)) {
        Touches open = seen_by_next_iteration(carried, stmt);
        append(open, condition);
        result = sequence(parts, open, inside);
        if (jumps || (result.last.size() <= most && count_bare(result.last) <= most_bare)) break;
        most = std::max(most, result.last.size());
        most_bare = std::max(most_bare, count_bare(result.last));
      }
      if (jumps) result.last = carried;
      const bool may_skip = jumps || !counted || around.scene.facts.bounds(counted->extent).least < 1;
      result.open = result.open || may_skip;
      result.warp_open = result.warp_open || may_skip;
      return result.stmt;
    });
    result.stmt = rebuilt;
    append(result.first, condition);
    append(result.last, condition);
    return result;
  }

  /// Those of an iteration's accesses that the next one may conflict with.
  static Touches seen_by_next_iteration(Touches touches, const Stmt& stmt) {
    const auto* loop = stmt.as<For>();
    touches = in_earlier_round(std::move(touches), stmt);
    if (loop && loop->kind == For::Kind::Independent) {
      std::erase_if(touches, [&](const Touch& touch) { return !is_scratch(touch, loop->body); });
    } else if (loop && loop->kind == For::Kind::Blocks) {
      std::erase_if(touches, [](const Touch& touch) { return touch.buffer->scope == Scope::Global; });
    }
    return touches;
  }

  /// Whether the access is to memory that the compiler added inside an independent loop, and reuses in each iteration.
  static bool is_scratch(const Touch& touch, const Stmt& body) {
    return touch.buffer->scope == Scope::Shared &&
           any_of(body, [&](const Stmt& inner) { return overwritten_by(inner) == touch.buffer; });
  }

  static void add_barriers_before_jumps(std::vector<Summary>& parts) {
    const std::function<Stmt(const Stmt&)> guard = [&](const Stmt& stmt) {
      if (stmt.is<Jump>()) return block({{Barrier{}, stmt.where()}, stmt});
      return stmt.is<For, While, Parallel>() ? stmt : map_fields(stmt, {.stmt = guard});
    };
    for (Summary& part : parts) part.stmt = guard(part.stmt);
  }

  const Launch& launch_;
  const Target& target_;
  TouchFinder touches_;
  const Dependence& on_thread_;
  bool any_waits_ = false;
  std::set<Threads> signalling_teams_;
  std::optional<std::pair<Touch, Touch>> latest_cause_;  ///< Of the newest barrier of a team.
};

}  // namespace

Launch place_barriers(Launch launch, const Context& context) {
  launch.body = with_proxy_fences(launch.body);
  const Scene block_scene = Scene::of({0, launch.threads}, context.facts(launch));
  launch.body = Placer(launch, context).place(launch.body, {.scene = block_scene}).stmt;
  return with_room_for_votes(std::move(launch), context.target);
}

}  // namespace tegula
