#include "passes/schedule/last_wave/costs.h"

#include <algorithm>
#include <cmath>

#include "ir/loops.h"
#include "passes/cost/resources.h"

namespace tegula::last_wave {
namespace {

constexpr int64_t kOperationsInAnIteration = 5;  ///< Of a parallel loop, such as one that unpacks weights.
/// One thread of the owner waits for each.
constexpr int64_t kMostHelpers = 31;
/// A split must save one part in this many of the launch's time.
constexpr int64_t kLeastGainInverse = 40;

}  // namespace

Costs estimate(const Sums& sums, const Launch& launch, int64_t shared_bytes, const std::vector<EarlyLoad>& loads,
               const Target& target) {
  const Target::Rates& rates = target.rates;
  int64_t multiplied = 0;
  int64_t operations = 0;
  int64_t loaded = 0;
  int64_t exchanged = 0;
  walk(sums.loop.body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>())
      multiplied += gemm->m() * gemm->n() * gemm->k() * bytes_of(gemm->a.buffer->type);
    const auto extents = stmt.is<Parallel>() ? constant_extents(*stmt.as<Parallel>()) : std::nullopt;
    if (extents) operations += volume(*extents) * kOperationsInAnIteration;
  });
  for (const EarlyLoad& load : loads) loaded += load.bytes;
  for (const Gemm& gemm : sums.gemms) exchanged += storage_bytes(gemm.c.buffer);
  const int64_t engines =
      std::max({int64_t{1}, multiplied / rates.product_bytes_per_cycle, loaded / rates.loaded_bytes_per_cycle});
  const int64_t arithmetic = operations / rates.operations_per_cycle;
  const int64_t step = std::max(engines, arithmetic);
  const int64_t exchange = ceil_divide(exchanged / rates.exchanged_bytes_per_cycle + rates.exchange_cycles, step);
  const int64_t fitting = std::max<int64_t>(blocks_in_shared_memory(shared_bytes, target), 1);
  const int64_t useful =
      arithmetic > engines ? std::clamp<int64_t>(rates.busy_threads / launch.threads, 1, fitting) : 1;
  return {.steps = sums.steps,
          .exchange = exchange,
          .signal = ceil_divide(rates.signal_cycles, step),
          .most_helpers = std::min<int64_t>(std::lround(std::sqrt(sums.steps / exchange)) - 1, kMostHelpers),
          .busy_blocks = useful * target.processors,
          .resident_blocks = fitting * target.processors};
}

Waves::Waves(const Expr& tiles, const Expr& launched, const Costs& costs, const SourceLocation& where) {
  const auto bind = [&](const char* name, const Expr& value) -> Expr {
    if (value.constant()) return value;
    bindings.emplace_back(Let{Var(name), value}, where);
    return bindings.back().as<Let>()->variable;
  };
  whole = bind("whole_waves", tiles / launched);
  owners = bind("owners", tiles - whole * launched);
  idle = bind("idle", maximum(launched - owners, 1));
  const Expr wanted = bind("helpers", minimum(maximum(idle / maximum(owners, 1), 1), costs.most_helpers));
  const Expr turns = bind("turns", (owners * wanted + idle - 1) / idle);
  // A helper's last part is in memory just as the owner ends its own steps.
  length = bind("part_steps", (costs.steps - turns * costs.exchange - costs.signal) / maximum(wanted + turns, 1));
  // Starting all blocks at once, as a split needs, takes about as long as a signal.
  const Expr saved = wanted * (length - costs.exchange) - costs.signal;
  // Where there are more blocks than that, one that is idle leaves its time to the others.
  const Expr pays = both(launched <= costs.busy_blocks, saved > (whole + 1) * costs.steps / kLeastGainInverse);
  parts = bind("parts", select(both(owners > 0, both(length >= kShortestPart, pays)), wanted, 0));
}

}  // namespace tegula::last_wave
