// Runs neighbouring blocks of a persistent grid as a cluster of two, where they load the same tile. Each fetches half
// of it for both, which saves the cache a third of its traffic in a GEMM. A slot is then free once both have released
// it.
#include <algorithm>

#include "ir/visit.h"
#include "passes/bulk_copies.h"
#include "passes/passes.h"

namespace tegula {
namespace {

constexpr int kCluster = 2;
/// Clusters start more slowly, which a grid of about one wave cannot make up for.
constexpr int64_t kFewestBlocks = 256;

/// Tells which of the producer's values are the same in both blocks of a cluster.
class Twins {
 public:
  Twins(const Launch& launch, const Stmt& producer) : facts_(Facts().within(rank_, kCluster)) {
    values_ = {{launch.blocks[0], Var("cluster") * kCluster + rank_}, {launch.launched, Var("clusters") * kCluster}};
    walk(producer, [&](const Stmt& stmt) {
      const auto* let = stmt.as<Let>();
      if (!let) return;
      // All that matters of a block's position in the grid is that the two are neighbours.
      const Expr value = value_of(let->value);
      const bool is_position = value->type == DType::Int32 && !uses(facts_.simplify(value - rank_), rank_) &&
                               facts_.divisible(value - rank_, kCluster);
      values_.emplace_back(let->variable, is_position ? Var("pair") * kCluster + rank_ : value);
    });
  }

  /// Whether they agree on the expressions of the statement itself.
  bool agree_on(const Stmt& stmt) const {
    bool agree = true;
    visit_fields(stmt, {.expr = [&](const Expr& expr) { agree = agree && !uses(value_of(expr), rank_); }});
    return agree;
  }

 private:
  Expr value_of(const Expr& expr) const { return facts_.simplify(substitute(expr, values_)); }

  Var rank_{"rank"};
  Facts facts_;
  Substitution values_;
};

/// One block's half of the boxes of a copy; null if they do not divide.
Stmt shared_moves(const Stmt& copy, const Expr& rank, const Target& target) {
  const Stmt moves = bulk_moves(*copy.as<Copy>(), target, copy.where());
  const auto* boxes = moves.as<For>();
  if (!boxes || boxes->extent->integer % kCluster != 0) return {};
  const Stmt move = substitute(boxes->body, {{boxes->variable, boxes->variable * kCluster + rank}});
  return moves.with(&For::extent, boxes->extent / kCluster).with(&For::body, move.with(&BulkMove::multicast, true));
}

}  // namespace

Launch multicast(Launch launch, const Context& context) {
  const int64_t count = launch.grid[0].constant().value_or(0);
  if (!launch.persistent || context.target.max_cluster < kCluster || count % kCluster != 0 || count < kFewestBlocks)
    return launch;
  Stmts teams = statements_of(launch.body);
  const Twins twins(launch, teams.front());
  // Both must go through every ring in step.
  const auto differs = [&](const Stmt& stmt) {
    // Both make the same number of rounds, since the grid and the blocks launched are even.
    const bool rounds =
        stmt.is<For>() && stmt.as<For>()->kind == For::Kind::Blocks && stmt.as<For>()->extent->op == Op::Variable;
    return stmt.is<If, For, While, Store>() && !rounds && !twins.agree_on(stmt);
  };
  if (any_of(teams.front(), differs)) return launch;

  teams.front() = rewrite_each<Copy>(teams.front(), [&](const Copy& copy, const Stmt& stmt) {
    Stmt moves = twins.agree_on(stmt) ? shared_moves(stmt, launch.blocks[0] % kCluster, context.target) : Stmt();
    if (!moves) return stmt;
    launch.cluster = kCluster;
    context.report.schedule.push_back(
        {stmt.where(), copy.to.buffer->name, "multicast", "two blocks each load half of it"});
    return moves;
  });
  if (launch.cluster == 1) return launch;
  BufferMap shared;
  walk(teams.front(), [&](const Stmt& stmt) {
    const auto* step = stmt.as<RingStep>();
    if (!step) return;
    shared[step->barriers] = changed(step->barriers, [](BufferNode& node) {
      for (size_t free = node.arrivals.size() / 2; free < node.arrivals.size(); ++free) node.arrivals[free] *= kCluster;
    });
  });
  launch.body = replace_buffers(block(teams), shared);
  return launch;
}

}  // namespace tegula
