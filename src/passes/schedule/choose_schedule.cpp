// Predicts a launch's time under each schedule. A producer team hides latency within one block, but takes threads and
// registers from the blocks that could have hidden it between them. Small and memory-bound kernels want those blocks.
#include "passes/schedule/choose_schedule.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "passes/cost/resources.h"
#include "passes/cost/trips.h"
#include "passes/cost/work.h"
#include "passes/shared/block_order.h"

namespace tegula {
namespace {

/// In the order that the option `tegula.schedule` counts.
constexpr std::array<Schedule, 4> kSchedules{{{"a producer and a persistent grid", true, true},
                                              {"a producer", true, false},
                                              {"no producer", false, false},
                                              {"no producer and two stages", false, false, 2}}};
/// A kernel with products has the first schedule, and any other the third, unless another saves this part of its time.
constexpr double kLeastGain = 0.1;

class Model {
 public:
  Model(const Launch& launch, const std::vector<EarlyLoad>& loads, int producers, const Context& context)
      : target_(context.target),
        threads_(launch.threads),
        producers_(producers),
        shared_(total_shared_bytes(launch.body)) {
    add(launch.body, 1, false, context);
    std::vector<Dependence> on_axes;
    for (size_t axis = 0; axis < launch.blocks.size(); ++axis) {
      const auto is_index = [index = launch.blocks[axis]](const Expr& node) { return node.get() == index.get(); };
      if (!launch.grid[axis].is(1)) on_axes.emplace_back(launch.body, is_index);
    }
    for (const EarlyLoad& load : loads) {
      slot_bytes_ += load.bytes;
      gathers_ = gathers_ || contains<Parallel>(load.stmt);
      // What several blocks load comes from the cache.
      const bool is_own = std::ranges::all_of(on_axes, [&](const Dependence& axis) { return axis.within(load.stmt); });
      load_cycles_ +=
          static_cast<double>(load.bytes) /
          static_cast<double>(is_own ? target_.rates.memory_bytes_per_cycle : target_.rates.loaded_bytes_per_cycle);
    }
    int64_t bytes = 0;
    for (const Buffer& buffer : buffers_in(launch.body))
      bytes += buffer->scope == Scope::Fragment ? storage_bytes(buffer) : 0;
    registers_ =
        std::min<int64_t>(bytes / kRegisterBytes / threads_ + RegisterBudget::kConsumerScalars, target_.max_registers);
  }

  bool multiplies() const { return loops_.matrix > 0; }

  double cycles(const Schedule& schedule, int64_t blocks) const {
    const Target::Rates& rates = target_.rates;
    int64_t slots = std::min(stages_, schedule.most_stages);
    while (slots > 1 && shared_ + (slots - 1) * slot_bytes_ > target_.shared_bytes) --slots;
    const int64_t resident = resident_blocks(schedule, slots);

    // Without a producer, the user's threads issue each copy, and meet at a barrier that drains the matrix unit.
    constexpr double kOperationsForCopy = 4;
    constexpr double kDrained = 1.25;
    const double copies = static_cast<double>(slot_bytes_) / kVectorBytes * kOperationsForCopy;
    const double issue = schedule.teams ? 0 : copies / static_cast<double>(rates.operations_per_cycle);
    constexpr double kBarriersForRing = 3;
    const double matrix = loops_.matrix / steps_ * (schedule.teams || !loops_.asynchronous ? 1 : kDrained);
    const double arithmetic = loops_.arithmetic / steps_ + issue;
    // A team that gathers signals a slot thread by thread, which keeps the path to shared memory from its loads.
    const double signalling = schedule.teams && gathers_ ? producers_ / 2.0 : 0;
    const double work = std::max({matrix, arithmetic, load_cycles_ + signalling});

    const double idle = std::max(1.0, static_cast<double>(rates.busy_threads) / threads_);
    const auto barrier = static_cast<double>(rates.barrier_cycles);
    const auto latency = static_cast<double>(rates.memory_cycles);
    const double alone =
        matrix + arithmetic * idle + (loops_.barriers / steps_ + (schedule.teams ? kBarriersForRing : 2)) * barrier;
    const double step = std::max(alone, (latency + alone) / static_cast<double>(slots));
    const double start = static_cast<double>(rates.block_start_cycles) * (schedule.teams ? 2 : 1) + latency;
    const double finish = rest_.matrix + rest_.arithmetic * idle + rest_.barriers * barrier;
    const double rest = std::max({rest_.matrix, rest_.arithmetic, rest_.memory});

    const auto wave = [&](int64_t together) {
      const double lone = (schedule.tile_loop ? 0 : start) + steps_ * step + finish;
      return together == 0 ? 0 : std::max(static_cast<double>(together) * (steps_ * work + rest), lone);
    };
    const int64_t each = ceil_divide(blocks, target_.processors);
    const int64_t waves = each / resident;
    return (schedule.tile_loop ? start : 0) + static_cast<double>(waves) * wave(resident) + wave(each % resident);
  }

 private:
  void add(const Stmt& stmt, double times, bool is_pipelined, const Context& context) {
    (is_pipelined ? loops_ : rest_).add(work_of(stmt, target_), times);
    if (stmt.is<Parallel>()) return;
    if (stmt.is<For, While>()) times *= static_cast<double>(trips(stmt));
    if (const auto* loop = stmt.as<For>(); loop && loop->stages > 0) {
      stages_ = std::max(stages_, context.budget.slots(loop->stages));
      steps_ = std::max(steps_, times);
      is_pipelined = true;
    }
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { add(inner, times, is_pipelined, context); }});
  }

  int64_t resident_blocks(const Schedule& schedule, int64_t slots) const {
    const int64_t producers = schedule.teams ? producers_ : 0;
    const int64_t registers = registers_ * threads_ + RegisterBudget::kComfortable * producers;
    return std::max<int64_t>(
        1, std::min({schedule.teams ? RegisterBudget::kMostBlocks : int64_t{target_.max_processor_blocks},
                     blocks_in_shared_memory(shared_ + (slots - 1) * slot_bytes_, target_),
                     target_.max_processor_threads / (threads_ + producers), target_.processor_registers / registers}));
  }

  const Target& target_;
  int threads_, producers_;
  int64_t shared_;  ///< With one slot for each ring.
  int64_t slot_bytes_ = 0;
  int64_t registers_ = 0;
  bool gathers_ = false;
  int stages_ = 1;
  double steps_ = 1;
  double load_cycles_ = 0;  ///< Of one step.
  Work loops_, rest_;
};

}  // namespace

Schedule choose_schedule(const Launch& launch, const std::vector<EarlyLoad>& loads, int producers,
                         const Context& context) {
  const Model model(launch, loads, producers, context);
  const std::optional<int64_t> blocks = block_count(launch).constant();
  std::array<double, kSchedules.size()> cycles{};
  std::ranges::transform(kSchedules, cycles.begin(), [&](const Schedule& schedule) {
    // A dynamic grid is priced as a small one and as a large one.
    constexpr int64_t kManyWaves = 32;
    const int64_t few = context.target.processors;
    return blocks ? model.cycles(schedule, *blocks)
                  : std::sqrt(model.cycles(schedule, few) * model.cycles(schedule, few * kManyWaves));
  });
  size_t chosen = std::ranges::min_element(cycles) - cycles.begin();
  const size_t usual = model.multiplies() ? 0 : 2;
  if (cycles[chosen] > (1 - kLeastGain) * cycles[usual]) chosen = usual;
  if (const int forced = context.program.options.schedule; forced > 0) chosen = (forced - 1) % kSchedules.size();

  std::vector<std::string> others;
  for (size_t index = 0; index < kSchedules.size(); ++index) {
    if (index != chosen) others.push_back(text("{:.0f} with {}", cycles[index], kSchedules[index].name));
  }
  context.report.schedule.push_back({launch.where, "schedule", std::string(kSchedules[chosen].name),
                                     text("{:.0f} cycles predicted, against {}", cycles[chosen], join(others))});
  return kSchedules[chosen];
}

}  // namespace tegula
