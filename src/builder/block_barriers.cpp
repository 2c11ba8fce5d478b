#include "builder/block_barriers.h"

#include <algorithm>

#include "ir/visit.h"

namespace tegula::builder {
namespace {

/// No id of the user's is negative.
constexpr int kWholeBlockKey = -1;

/// `meets` has an entry for each thread of the block, and is set for those that come to a joined barrier.
Stmt join_in(const Stmt& stmt, const Team* team, std::vector<bool>& meets) {
  const int all = static_cast<int>(meets.size());
  if (const auto* barrier = stmt.as<Barrier>()) {
    const bool is_plain =
        barrier->span == Barrier::Span::Team && barrier->owner == Barrier::Owner::Team && barrier->key != kCountedKey;
    if (!is_plain || team == nullptr || team->count == all || team->first % kLanes != 0 || team->count % kLanes != 0) {
      return stmt;
    }
    std::fill_n(meets.begin() + team->first, team->count, true);
    return {Barrier{.threads = all, .owner = Barrier::Owner::User, .key = kWholeBlockKey}, stmt.where()};
  }
  const Team* inner = stmt.is<Team>() ? stmt.as<Team>() : team;
  return map_fields(stmt, {.stmt = [&](const Stmt& part) { return join_in(part, inner, meets); }});
}

}  // namespace

Program join_team_barriers(Program program) {
  for (Launch& launch : program.launches) {
    std::vector<bool> meets(launch.threads);
    const Stmt joined = join_in(launch.body, nullptr, meets);
    if (std::count(meets.begin(), meets.end(), false) == 0) launch.body = joined;
  }
  return program;
}

}  // namespace tegula::builder
