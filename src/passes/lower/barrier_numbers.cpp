#include "passes/lower/barrier_numbers.h"

namespace tegula {

Stmt BarrierNumbers::number(const Stmt& stmt, const Lowering& lowering) {
  Barrier barrier = *stmt.as<Barrier>();
  const Threads& team = lowering.site.team;
  const Target& target = lowering.context.target;
  if (barrier.span != Barrier::Span::Team) return stmt;
  if (barrier.owner == Barrier::Owner::User) {
    barrier.name = number_of(barrier.key);
    if (std::ssize(given_) + turns_ < target.named_barriers) return {barrier, stmt.where()};
    if (target.named_barriers == 1) {
      throw UnsupportedError(stmt.where(), "{} has no named barriers", target.name)
          .hint("let all threads meet at T.sync_threads()");
    }
    throw UnsupportedError(stmt.where(), "{} has no barrier left for the id {}", target.name, barrier.key)
        .hint(text("ids and ranges of threads may take {} in all", target.named_barriers - 1));
  }
  if (barrier.owner == Barrier::Owner::Turn) {
    turns_ = std::max(turns_, barrier.key + 1);
    barrier.name = target.named_barriers - 1 - barrier.key;
  } else {
    if (team.count == 1) return {};
    barrier.threads = team.count;
    if (team.count == lowering.launch.threads) return {barrier, stmt.where()};
    barrier.name = number_of(team);
  }
  if (!team.are_whole(target.warp_size) || std::ssize(given_) + turns_ >= target.named_barriers) {
    throw UnsupportedError(stmt.where(), "threads {} to {} need a barrier of their own here", team.first,
                           team.first + team.count - 1)
        .hint(text("use at most {} different ranges of threads, each a multiple of {}",
                   target.named_barriers - 1 - turns_, target.warp_size));
  }
  return {barrier, stmt.where()};
}

}  // namespace tegula
