// Puts a barrier between any two accesses that different threads of a team may make to the same memory, if one writes.
//
// Each statement is summed up by the accesses that can happen before its first barrier and after its last. A barrier
// goes in front of a statement whose first accesses conflict with those still open, so it stands outside a loop when
// it can. It never stands in control flow that threads take separately: a branch is cut around it. Global memory is
// ordered for tile operations, and for a store that all threads make alike: between statements that each thread runs
// for itself, that is the user's job.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/teams.h"
#include "passes/synchronise/open_branch.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

/// Each access is held against all that are open, so past this many they are merged, which can only add barriers.
constexpr size_t kMostExactTouches = 128;

struct Touch {
  Access::Kind kind;
  Buffer buffer;
  std::vector<Interval> box;  ///< Empty for "anywhere".
  Threads team;
  bool by_tile_operation;
  int64_t end = 0;  ///< Where the storage of a shared buffer stops.
  /// Set if the index on an axis is the thread's own plus a constant: that axis and constant.
  std::optional<std::pair<size_t, int64_t>> own_index;
  std::optional<Atomic::Kind> commutes_with;  ///< Set in an atomic whose order among those of its kind is not seen.
};

using Touches = std::vector<Touch>;

void append(Touches& touches, const Touches& more) { touches.insert(touches.end(), more.begin(), more.end()); }

bool conflict(const Touch& a, const Touch& b) {
  if (a.kind == Access::Kind::Read && b.kind == Access::Kind::Read) return false;
  if (a.commutes_with && a.commutes_with == b.commutes_with) return false;
  const Buffer& first = root(a.buffer);
  const Buffer& second = root(b.buffer);
  if (first->scope != second->scope || (a.team == b.team && a.team.count == 1)) return false;
  if (first->scope == Scope::Global && !a.by_tile_operation && !b.by_tile_operation) return false;
  if (first != second) {
    if (first->scope == Scope::Global) return Effects{{}, {first}}.clobbers(second);
    return first->offset < b.end && second->offset < a.end;
  }
  if (a.buffer == b.buffer && a.own_index && a.own_index == b.own_index) return false;
  for (size_t axis = 0; a.buffer == b.buffer && axis < std::min(a.box.size(), b.box.size()); ++axis) {
    if (a.box[axis].most < b.box[axis].least || b.box[axis].most < a.box[axis].least) return false;
  }
  return !first->self_ordered;
}

/// Fewer touches that conflict with all that these do: those that differ only in their places become one.
Touches coarsened(const Touches& touches) {
  std::map<std::tuple<int64_t, Access::Kind, Threads, bool, std::optional<Atomic::Kind>>, Touch> hulls;
  for (const Touch& touch : touches) {
    const std::tuple key(touch.buffer->id, touch.kind, touch.team, touch.by_tile_operation, touch.commutes_with);
    Touch& hull = hulls.try_emplace(key, touch).first->second;
    if (hull.own_index != touch.own_index) hull.own_index.reset();
    hull.box.resize(std::min(hull.box.size(), touch.box.size()));
    for (size_t axis = 0; axis < hull.box.size(); ++axis) {
      hull.box[axis] = {std::min(hull.box[axis].least, touch.box[axis].least),
                        std::max(hull.box[axis].most, touch.box[axis].most)};
    }
  }
  Touches result;
  for (const auto& entry : hulls) result.push_back(entry.second);
  return result;
}

struct Summary {
  Stmt stmt;
  Touches first;     ///< May come before any barrier.
  Touches last;      ///< May come after every barrier.
  bool open = true;  ///< Control may pass through without meeting a barrier.
};

class Placer {
 public:
  explicit Placer(const Launch& launch)
      : thread_(launch.thread),
        block_threads_(launch.threads),
        on_thread_(Dependence::on_thread(launch)),
        teams_signal_(contains<AwaitPhase>(launch.body)) {}

  Summary place(const Stmt& body, const Facts& facts, const Threads& team) const {
    return sequence(summarise_each(body, facts, team), {}, team);
  }

 private:
  std::vector<Summary> summarise_each(const Stmt& body, Facts facts, const Threads& team) const {
    std::vector<Summary> parts;
    for (const Stmt& stmt : statements_of(body)) {
      parts.push_back(summarise(stmt, facts, team));
      facts = facts.after(stmt);
    }
    return parts;
  }

  /// The threads that must meet between the two; empty if none.
  std::optional<Threads> who_meets(const Touches& earlier, const Touches& later, const Threads& team) const {
    std::optional<Threads> meeting;
    for (const Touch& a : earlier) {
      for (const Touch& b : later) {
        const bool side_by_side = !a.team.contains(b.team) && !b.team.contains(a.team);
        // Teams that signal each other through phase barriers order themselves, and could deadlock on a common barrier.
        if ((side_by_side && teams_signal_) || !conflict(a, b)) continue;
        if (a.team != b.team || (meeting && meeting != a.team)) return team;
        meeting = a.team;
      }
    }
    return meeting;
  }

  /// `open` are the accesses that may precede the sequence with no barrier between.
  Summary sequence(const std::vector<Summary>& parts, Touches open, const Threads& team) const {
    Summary result;
    Stmts body;
    size_t coarse = 0;
    for (const Summary& part : parts) {
      if (open.size() > coarse + kMostExactTouches) {
        open = coarsened(open);
        coarse = open.size();
      }
      const Stmt barrier(Barrier{}, part.stmt.where());
      const auto meeting = who_meets(open, part.first, team);
      if (meeting == team) {
        body.push_back(barrier);
        open.clear();
        result.last.clear();
        result.open = false;
      } else if (meeting) {
        body.emplace_back(Team{meeting->first, meeting->count, barrier}, barrier.where());
      }
      body.push_back(part.stmt);
      if (result.open) append(result.first, part.first);
      if (!part.open) {
        open.clear();
        result.last.clear();
        result.open = false;
      }
      append(open, part.last);
      append(result.last, part.last);
    }
    result.stmt = block(body);
    return result;
  }

  Touches own_touches(const Stmt& stmt, const Facts& facts, const Threads& team, bool by_tile_operation) const {
    Touches touches;
    for (const Access& access : stmt.is<RingStep>() ? std::vector<Access>() : own_accesses(stmt)) {
      if (access.buffer->scope != Scope::Shared && access.buffer->scope != Scope::Global) continue;
      Touch touch{access.kind, access.buffer, {}, team, by_tile_operation};
      if (const Buffer& owner = root(access.buffer); owner->scope == Scope::Shared)
        touch.end = owner->offset + storage_bytes(owner);
      if (const auto* atomic = stmt.as<Atomic>(); atomic && access.kind == Access::Kind::Atomic) {
        const bool shows_order = atomic->kind == Atomic::Kind::Store || (atomic->previous && by_tile_operation);
        if (!shows_order) touch.commutes_with = atomic->kind;
      }
      for (size_t axis = 0; axis < access.starts.size() && !access.buffer->self_ordered; ++axis) {
        const Interval start = facts.bounds(access.starts[axis]);
        if (access.extents[axis] == 1 && uses(access.starts[axis], thread_)) {
          if (const auto gap = facts.simplify(access.starts[axis] - thread_).constant()) touch.own_index = {axis, *gap};
        }
        touch.box.push_back({start.least, start.most > INT32_MAX ? INT64_MAX : start.most + access.extents[axis] - 1});
      }
      touches.push_back(std::move(touch));
    }
    return touches;
  }

  Touches all_touches(const Stmt& stmt, const Facts& facts, Threads team, bool by_tile_operation,
                      bool together = true) const {
    if (const auto* inner = stmt.as<Team>()) team = {inner->first, inner->count};
    by_tile_operation = by_tile_operation || stmt.is<Parallel, BulkCopy, Gemm>() ||
                        (together && stmt.is<Store>() && !on_thread_.within(stmt));
    Touches touches = own_touches(stmt, facts, team, by_tile_operation);
    map_children(stmt, facts, [&](const Stmt& inner, const Facts& known) {
      append(touches, all_touches(inner, known, team, by_tile_operation, together && !is_steered(stmt)));
      return inner;
    });
    return touches;
  }

  Summary summarise(const Stmt& stmt, const Facts& facts, const Threads& team) const {
    if (const auto* barrier = stmt.as<Barrier>())
      return {.stmt = stmt, .open = barrier->span == Barrier::Span::Warp || !barrier->waits};
    const bool together = stmt.is<If, For, While>() && !is_steered(stmt);
    if (together) return stmt.is<If>() ? summarise_branch(stmt, facts, team) : summarise_loop(stmt, facts, team);
    if (const auto opened = stmt.is<If>() ? summarise_opened(stmt, facts, team) : std::nullopt) return *opened;
    const Touches touches = all_touches(stmt, facts, team, false);
    const auto* inner = stmt.as<Team>();
    return {inner ? stmt.with(&Team::body, place(inner->body, facts, {inner->first, inner->count}).stmt) : stmt,
            touches, touches};
  }

  /// A branch that threads take separately, opened up; empty if it needs no barrier inside, or can have none.
  std::optional<Summary> summarise_opened(const Stmt& stmt, const Facts& facts, const Threads& team) const {
    const If& branch = *stmt.as<If>();
    const auto passing = threads_passing(branch.condition, thread_, team, 1);
    const bool may_deadlock = teams_signal_ && team.count == block_threads_;
    if (may_deadlock || guards_.contains(stmt.id()) || (passing && passing->count == 1 && !branch.otherwise))
      return std::nullopt;
    OpenBranch opened = open_branch(stmt, on_thread_);
    if (!opened.steps) return std::nullopt;
    std::swap(guards_, opened.guards);
    const Summary summary = place(opened.steps, facts, team);
    std::swap(guards_, opened.guards);
    return contains<Barrier>(summary.stmt) ? std::optional(summary) : std::nullopt;
  }

  bool is_steered(const Stmt& stmt) const { return on_thread_.steers(stmt) || guards_.contains(stmt.id()); }

  Summary summarise_branch(const Stmt& stmt, const Facts& facts, const Threads& team) const {
    const Touches condition = own_touches(stmt, facts, team, false);
    Summary result{.first = condition, .open = !stmt.as<If>()->otherwise || !stmt.as<If>()->then};
    result.stmt = map_children(stmt, facts, [&](const Stmt& side, const Facts& known) {
      const Summary taken = sequence(summarise_each(side, known, team), condition, team);
      append(result.first, taken.first);
      append(result.last, taken.last);
      result.open = result.open || taken.open;
      return taken.stmt;
    });
    if (result.open) append(result.last, condition);
    return result;
  }

  Summary summarise_loop(const Stmt& stmt, const Facts& facts, const Threads& team) const {
    const auto* counted = stmt.as<For>();
    const Touches condition = own_touches(stmt, facts, team, false);
    Summary result;
    const Stmt rebuilt = map_children(stmt, facts, [&](const Stmt& body, const Facts& known) {
      std::vector<Summary> parts = summarise_each(body, known, team);
      const bool jumps = jumps_out(body);
      Touches carried = jumps ? all_touches(body, known, team, false) : sequence(parts, condition, team).last;
      if (!condition.empty()) {
        // The condition is read again after the body, also by a thread that has run `continue`.
        parts.push_back({.first = condition});
        if (jumps && who_meets(carried, condition, team)) add_barriers_before_jumps(parts);
      }
      // A barrier for what is carried in can replace a later one, which leaves more to be carried out.
      const auto place_after = [&](const Touches& earlier) {
        Touches open = seen_by_next_iteration(earlier, counted);
        append(open, condition);
        return sequence(parts, open, team);
      };
      for (result = place_after(carried); !jumps && result.last.size() > carried.size();) {
        carried = result.last;
        result = place_after(carried);
      }
      if (jumps) result.last = carried;
      result.open = result.open || jumps || !counted || facts.bounds(counted->extent).least < 1;
      return result.stmt;
    });
    result.stmt = rebuilt;
    append(result.first, condition);
    append(result.last, condition);
    return result;
  }

  /// Those of an iteration's accesses that the next one may conflict with. `loop` is null for a While.
  static Touches seen_by_next_iteration(Touches touches, const For* loop) {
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

  Var thread_;
  int block_threads_;
  Dependence on_thread_;
  bool teams_signal_;
  mutable std::set<const void*> guards_;  ///< Those of the branch that is being opened.
};

/// Bulk copies and asynchronous units reach shared memory by a path of their own, which a barrier alone does not order
/// with plain accesses. So a fence follows plain writes of what they read, and plain reads of a ring's slot.
Stmt with_proxy_fences(const Stmt& body) {
  BufferSet read_by_engines;
  BufferSet read_by_threads;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) {
      for (const Role role : {Role::A, Role::B}) {
        (reads_in_place(*gemm, role) ? read_by_engines : read_by_threads)
            .insert(root(OperandView(*gemm, role).region.buffer));
      }
      return;
    }
    for (const Access& access : stmt.is<Wait>() ? std::vector<Access>() : own_accesses(stmt)) {
      if (access.kind != Access::Kind::Read || access.buffer->scope != Scope::Shared) continue;
      (stmt.is<BulkCopy>() ? read_by_engines : read_by_threads).insert(root(access.buffer));
    }
  });
  const auto any_in = [](const auto& buffers, const BufferSet& set) {
    return std::ranges::any_of(buffers, [&](const Buffer& buffer) { return set.contains(buffer); });
  };
  const std::function<Stmt(const Stmt&)> fence = [&](const Stmt& stmt) {
    const Stmt proxy(Fence{Fence::Kind::AsyncProxy}, stmt.where());
    if (const auto* step = stmt.as<RingStep>()) {
      return step->kind == RingStep::Kind::Release && any_in(step->tiles, read_by_threads) ? block({proxy, stmt})
                                                                                           : stmt;
    }
    if (stmt.is<BulkCopy, Gemm>() || (stmt.is<Parallel>() && stmt.as<Parallel>()->asynchronous)) return stmt;
    if (stmt.is<Block>() || (!stmt.is<Parallel>() && is_collective(stmt))) return map_fields(stmt, {.stmt = fence});
    return any_in(effects_of(stmt).writes, read_by_engines) ? block({stmt, proxy}) : stmt;
  };
  return fence(body);
}

}  // namespace

Launch place_barriers(Launch launch, const Context& context) {
  launch.body = with_proxy_fences(launch.body);
  launch.body = Placer(launch).place(launch.body, context.facts(launch), {0, launch.threads}).stmt;
  return launch;
}

}  // namespace tegula
