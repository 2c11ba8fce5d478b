#include "emit/cuda_teams.h"

#include <algorithm>

#include "ir/visit.h"

namespace tegula {
namespace {

Expr is_member(const Team& team, const Launch& launch, int warp_size) {
  const int end = team.first + team.count;
  const bool whole_warps = team.first % warp_size == 0 && (end % warp_size == 0 || end == launch.threads);
  const int unit = whole_warps ? warp_size : 1;
  const Expr index = whole_warps ? launch.warp : launch.thread;
  if (team.count == unit && team.count < launch.threads) return equal(index, team.first / unit);
  return both(team.first == 0 ? boolean(true) : index >= team.first / unit,
              end == launch.threads ? boolean(true) : index < end / unit);
}

}  // namespace

Stmt branch_on_teams(const Stmt& stmt, const Launch& launch, int warp_size) {
  FieldMap inside;
  inside.stmt = [&](const Stmt& inner) { return branch_on_teams(inner, launch, warp_size); };
  Stmts result;
  Stmts arms;
  const auto end_branch = [&] {
    int threads = 0;
    for (const Stmt& arm : arms) threads += arm.as<Team>()->count;
    Stmt branch;
    for (; !arms.empty(); arms.pop_back()) {
      const Stmt& arm = arms.back();
      const bool is_the_rest = !branch && threads == launch.threads && arms.size() > 1;
      branch = is_the_rest ? arm : Stmt(If{is_member(*arm.as<Team>(), launch, warp_size), arm, branch}, arm.where());
    }
    result.push_back(branch);
  };
  for (const Stmt& original : statements_of(stmt)) {
    const Stmt next = map_fields(original, inside);
    const Team* team = next.as<Team>();
    const auto overlaps = [&](const Stmt& arm) {
      const Team& other = *arm.as<Team>();
      return team->first < other.first + other.count && other.first < team->first + team->count;
    };
    if (team == nullptr || std::ranges::any_of(arms, overlaps)) end_branch();
    (team != nullptr ? arms : result).push_back(next);
  }
  end_branch();
  return block(result);
}

}  // namespace tegula
