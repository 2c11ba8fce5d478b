#include "passes/shared/teams.h"

#include <algorithm>
#include <numeric>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"

namespace tegula {
namespace {

/// The teams that use each fragment.
std::map<Buffer, std::set<Threads>, BufferOrder> find_users(const Launch& launch, const Context& context) {
  std::map<Buffer, std::set<Threads>, BufferOrder> users;
  context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto note = [&](const Buffer& buffer) {
      if (buffer->scope == Scope::Fragment) users[root(buffer)].insert(site.team);
    };
    for (const Access& access : own_accesses(stmt)) note(access.buffer);
    for (const Buffer& buffer : stmt.is<Parallel>() ? buffers_in(stmt) : BufferSet()) note(buffer);
    return stmt;
  });
  return users;
}

using Work = std::map<Threads, Stmts>;

/// For each buffer, the bodies that name it of each team.
std::map<Buffer, Work, BufferOrder> find_work(const Stmt& body) {
  std::map<Buffer, Work, BufferOrder> work;
  walk(body, [&](const Stmt& stmt) {
    const auto* team = stmt.as<Team>();
    for (const Buffer& buffer : team ? buffers_in(stmt) : BufferSet())
      work[buffer][{team->first, team->count}].push_back(team->body);
  });
  return work;
}

/// Whether the teams have no thread in common, and each sets the fragment before it reads it.
bool work_apart(Work& work, const Buffer& fragment, const std::set<Threads>& teams) {
  const auto overlap = [](const Threads& a, const Threads& b) { return a.first + a.count > b.first; };
  const auto starts_afresh = [&](const Threads& team) { return !reads_old_contents(block(work[team]), fragment); };
  return std::ranges::adjacent_find(teams, overlap) == teams.end() && std::ranges::all_of(teams, starts_afresh);
}

Buffer copy_for(const Threads& team, const Buffer& fragment) {
  return changed(fragment, [&](BufferNode& node) {
    if (!node.layout || team.contains(threads_of(*node.layout))) return;
    const Layout shifted = node.layout->starting_at(team.first + node.layout->first_thread());
    if (team.contains(threads_of(shifted))) node.layout = shifted;
  });
}

/// The threads of `team` that pass a test of their index alone, if they are a range of whole warps or one thread.
std::optional<Threads> threads_passing(const Expr& condition, const Var& thread, const Threads& team, int warp_size) {
  std::vector<int64_t> threads(team.count);
  std::iota(threads.begin(), threads.end(), team.first);
  const auto passes = evaluate(condition, {{thread, threads}}, threads.size());
  if (!passes) return std::nullopt;
  const auto first = std::ranges::find(*passes, 1);
  const auto last = std::find(first, passes->end(), 0);
  const Threads range{team.first + static_cast<int>(first - passes->begin()), static_cast<int>(last - first)};
  const bool is_range = range.count > 0 && std::count(last, passes->end(), 1) == 0;
  return is_range && (range.count == 1 || range.are_whole(warp_size)) ? std::optional(range) : std::nullopt;
}

}  // namespace

Stmt team_with(const Stmt& body, Team::Role role) {
  for (const Stmt& stmt : statements_of(body)) {
    if (stmt.is<Team>() && stmt.as<Team>()->role == role) return stmt;
  }
  return {};
}

Stmt replace_team(const Stmt& body, const Stmt& team) {
  Stmts parts = statements_of(body);
  std::ranges::replace_if(
      parts, [&](const Stmt& part) { return part.is<Team>() && part.as<Team>()->role == team.as<Team>()->role; }, team);
  return block(parts);
}

Stmt find_signalling_teams(const Launch& launch, const Context& context) {
  if (!any_of(launch.body, waits_for_team)) return launch.body;
  const Dependence on_thread = Dependence::on_thread(launch);
  const auto is_shared = [](const Buffer& buffer) {
    return buffer->scope == Scope::Shared && buffer->arrivals.empty();
  };
  const std::function<Stmt(const Stmt&, const Threads&)> visit = [&](const Stmt& stmt, const Threads& team) -> Stmt {
    const bool passes_data = (any_of(stmt, signals_team) || any_of(stmt, waits_for_team)) &&
                             std::ranges::any_of(buffers_in(stmt), is_shared);
    if (!passes_data || stmt.is<Parallel>()) return stmt;
    if (const auto* branch = stmt.as<If>(); branch && uses(branch->condition, launch.thread)) {
      if (jumps_out(stmt) || !evaluate(branch->condition, {{launch.thread, {team.first}}}, 1)) return stmt;
      const auto side = [&](const Stmt& body, const Expr& taken) -> Stmt {
        const auto range = body ? threads_passing(taken, launch.thread, team, context.target.warp_size) : std::nullopt;
        return range ? Stmt(Team{range->first, range->count, visit(body, *range)}, stmt.where()) : when(taken, body);
      };
      return block({side(branch->then, branch->condition), side(branch->otherwise, negation(branch->condition))});
    }
    if (on_thread.steers(stmt)) return stmt;
    const auto* inner = stmt.as<Team>();
    const Threads inside = inner ? Threads{inner->first, inner->count} : team;
    return map_fields(stmt, {.stmt = [&](const Stmt& part) { return visit(part, inside); }});
  };
  return visit(launch.body, {0, launch.threads});
}

Stmt give_fragments_to_teams(const Launch& launch, const Context& context) {
  if (!contains<Team>(launch.body)) return launch.body;
  auto work = find_work(launch.body);
  std::map<Threads, BufferMap> own;
  for (const auto& [fragment, teams] : find_users(launch, context)) {
    if (teams.size() > 1 && !work_apart(work[fragment], fragment, teams)) continue;
    for (const Threads& team : teams) {
      if (team.count < launch.threads) own[team][fragment] = copy_for(team, fragment);
    }
  }
  return rewrite_each<Team>(launch.body, [&](const Team& team, const Stmt& stmt) {
    return replace_buffers(stmt, own[{team.first, team.count}]);
  });
}

Stmt lend_to_teams(const Stmt& stmt, const Buffer& fragment, Report& report) {
  const auto* team = stmt.as<Team>();
  if (!team || Threads{team->first, team->count}.contains(threads_of(fragment->layout.value()))) {
    return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return lend_to_teams(inner, fragment, report); }});
  }
  const auto multiplies = [&](const Stmt& inner) { return inner.is<Gemm>() && buffers_in(inner).contains(fragment); };
  if (!buffers_in(stmt).contains(fragment) || any_of(stmt, multiplies)) return stmt;
  const SourceLocation& where = stmt.where();
  const Buffer copy =
      make_buffer(fragment->name + "_lent", fragment->type, Scope::Shared, constant_shape(fragment), where);
  const bool writes = effects_of(stmt).writes.contains(fragment);
  report.conversions.push_back({where, fragment->name, "through shared memory", "other threads hold part of it",
                                storage_bytes(copy) * (writes ? 2 : 1)});
  return block({as_parallel(copy_whole(fragment, copy, where)), replace_buffers(stmt, {{fragment, copy}}),
                writes ? as_parallel(copy_whole(copy, fragment, where)) : Stmt()});
}

}  // namespace tegula
