#include "passes/schedule/share_loads.h"

#include <algorithm>
#include <span>

#include "analysis/dependence.h"

namespace tegula {
namespace {

constexpr int kBothBlocks = 0b11;

}  // namespace

std::optional<Sharing> find_sharing(const Launch& launch, const std::vector<EarlyLoad>& loads, const Context& context) {
  if (!context.target.rates.shares_loads) return std::nullopt;
  std::optional<Sharing> best;
  int64_t most = 0;
  for (size_t axis = 0; axis < launch.blocks.size(); ++axis) {
    const auto along = Dependence::on_variables(launch.body, {launch.blocks[axis]});
    const auto steers_loads = [&](const Stmt& stmt) {
      return along.steers(stmt) && (contains<Copy, BulkCopy, Jump>(stmt) || any_of(stmt, is_plain_load));
    };
    if (!context.facts(launch).divisible(launch.grid[axis], 2) || any_of(launch.body, steers_loads)) continue;
    Sharing sharing{axis};
    int64_t bytes = 0;
    for (const EarlyLoad& load : loads) {
      sharing.is_shared.push_back(!along.within(load.stmt));
      bytes += sharing.is_shared.back() ? load.bytes : 0;
    }
    if (bytes > most) std::tie(best, most) = std::pair(sharing, bytes);
  }
  return best;
}

void share_loads(Launch& launch, Slices& slices, size_t axis) {
  launch.cluster.assign(launch.blocks.size(), 1);
  launch.cluster[axis] = 2;
  const auto along = Dependence::on_variables(slices.producer, {launch.blocks[axis]});
  BufferMap widened;
  slices.producer = rewrite_each<BulkCopy>(slices.producer, [&](const BulkCopy& copy, const Stmt& stmt) {
    if (along.within(stmt)) return stmt;
    const Buffer& barriers = copy.barrier.value().buffer;
    widened.try_emplace(barriers, changed(barriers, [](BufferNode& node) {
                          for (int& readers : std::span(node.arrivals).last(node.arrivals.size() / 2)) readers *= 2;
                        }));
    return stmt.with(&BulkCopy::receivers, kBothBlocks);
  });
  for (Stmt* slice : {&slices.producer, &slices.consumer}) *slice = replace_buffers(*slice, widened);
}

}  // namespace tegula
