// Predicts a launch's time under each schedule. A producer team hides latency within one block, but takes threads and
// registers from the blocks that could have hidden it between them. Small and memory-bound kernels want those blocks.
#include "passes/schedule/choose_schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <span>

#include "ir/loops.h"
#include "passes/cost/effort.h"
#include "passes/cost/resources.h"
#include "passes/cost/trips.h"
#include "passes/schedule/share_loads.h"
#include "passes/shared/block_order.h"

namespace tegula {
namespace {

/// In the order that the option `tegula.schedule` counts.
const std::array<Schedule, 5> kSchedules{
    {{"a producer and a persistent grid", true, true},
     {"a producer", true, false},
     {"no producer", false, false},
     {"no producer and two stages", false, false, 2},
     {"a producer, a persistent grid and shared loads", true, true, INT32_MAX, true}}};
const Schedule kAsWritten{.most_stages = 1};
/// A kernel with products whose loads a producer would make has the first schedule, and any other the third, unless
/// another saves this part of its time.
constexpr double kLeastGain = 0.1;
constexpr double kTie = 0.02;
/// Threads that copy for themselves also work out addresses and guards, which the model leaves out.
constexpr double kLeastGainWithoutProducer = 0.15;
/// Threads that also load for themselves wait for memory, which the model underrates and only more blocks hide.
constexpr double kLeastGainBesideLoads = 0.35;

/// Roughly what a Copy or a Parallel reads from global memory: for each load, an element for each value of its axes.
double loaded_bytes(const Stmt& stmt) {
  const Stmt spelled = stmt.is<Parallel>() ? stmt : as_parallel(stmt);
  const Parallel& loop = *spelled.as<Parallel>();
  std::vector<Dependence> on_axes;
  for (const Var& axis : loop.axes) on_axes.push_back(Dependence::on_variables(loop.body, {axis}));
  double total = 0;
  walk_exprs(loop.body, [&](const Expr& node) {
    if (node->op != Op::Load || node->buffer->scope != Scope::Global) return;
    double bytes = bytes_of(node->type);
    for (size_t axis = 0; axis < on_axes.size(); ++axis)
      bytes *= on_axes[axis].of(node) ? static_cast<double>(loop.extents[axis]->integer) : 1;
    total += bytes;
  });
  return total;
}

/// A row that starts inside a line of the cache also touches the next, which costs about a third more.
double cost_of_pitch(const Stmt& load) {
  const auto* copy = load.as<Copy>();
  if (!copy || copy->from.starts.size() < 2) return 1;
  const Expr pitch = strides_of(copy->from.buffer).end()[-2] * bytes_of(copy->from.buffer->type);
  return pitch.constant().value_or(0) % Placement::kLineBytes != 0 ? 4.0 / 3 : 1;
}

class Model {
 public:
  Model(const Launch& launch, const Producer& producer, const Context& context)
      : target_(context.target),
        threads_(launch.threads),
        producers_(producer.threads),
        whole_(needs_of(launch.body)),
        outer_bytes_(producer.outer_bytes),
        registers_to_issue_(registers_to_issue(launch.body)),
        gathers_(producer.gathers),
        may_deepen_(!context.budget.is_short_for_rings()) {
    const std::vector<EarlyLoad>& loads = producer.loads;
    for (const EarlyLoad& load : loads) walk(load.stmt, [&](const Stmt& part) { early_.insert(part.id()); });
    add(launch.body, 1, false, context);
    std::vector<Dependence> on_axes;
    for (size_t axis = 0; axis < launch.blocks.size(); ++axis) {
      if (!launch.grid[axis].is(1)) on_axes.push_back(Dependence::on_variables(launch.body, {launch.blocks[axis]}));
    }
    const auto on_data = Dependence::on_data(launch.body);
    if (!gathers_) sharing_ = find_sharing(launch, loads, context);
    for (size_t index = 0; index < loads.size(); ++index) {
      const EarlyLoad& load = loads[index];
      slot_bytes_ += load.bytes;
      // What several blocks load comes from the cache.
      const bool is_own = std::ranges::all_of(on_axes, [&](const Dependence& axis) { return axis.within(load.stmt); });
      const double cycles =
          is_own ? static_cast<double>(load.bytes) / static_cast<double>(target_.rates.memory_bytes_per_cycle)
                 : cost_of_pitch(load.stmt) * static_cast<double>(load.bytes) /
                       static_cast<double>(target_.rates.loaded_bytes_per_cycle);
      load_cycles_ += cycles;
      loads_picked_tiles_ = loads_picked_tiles_ || on_data.within(load.stmt);
      // Loads of whole lines keep up without it, and clusters then only cost their signals.
      if (sharing_ && sharing_->is_shared[index] && cost_of_pitch(load.stmt) > 1) saved_cycles_ += cycles / 2;
    }
  }

  const std::optional<Sharing>& sharing() const { return sharing_; }

  /// Whether data picks the tiles, as it does an expert's weights. Those come from memory, and only blocks
  /// that start together find each other's in the cache. With a fixed share of the grid each, they drift apart.
  bool loads_picked_tiles() const { return loads_picked_tiles_; }

  /// Whether a producer would make nearly all the loads of the pipelined loops.
  bool covers_loads() const { return 4 * late_bytes_ / steps_ < static_cast<double>(slot_bytes_); }

  /// Whether the user's threads wait for their own products, and a producer would take most of the blocks that hide
  /// that.
  bool wants_many_blocks() const {
    return !loops_.asynchronous && resident_blocks(kAsWritten) >= 2 * RegisterBudget::kMostBlocks;
  }

  double cycles(const Schedule& schedule, int64_t blocks) const {
    const Target::Rates& rates = target_.rates;
    const int64_t slots = slots_of(schedule) + extra_slots(schedule, blocks);
    const int64_t resident = resident_blocks(schedule);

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
    const double work =
        std::max({matrix, arithmetic, load_cycles_ - (schedule.shares ? saved_cycles_ : 0) + signalling});

    const double idle = std::max(1.0, static_cast<double>(rates.busy_threads) / threads_);
    const auto barrier = static_cast<double>(rates.barrier_cycles);
    const auto latency = static_cast<double>(rates.memory_cycles);
    const double alone = matrix + arithmetic * idle + (covers_loads() ? 0 : latency) +
                         (loops_.barriers / steps_ + (schedule.teams ? kBarriersForRing : 2)) * barrier;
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

  /// A tile that the pipelined loops leave alone can lie where theirs do, unless the next block is filling those.
  int64_t resident_blocks(const Schedule& schedule) const {
    return resident_blocks(schedule, {(schedule.tile_loop ? whole_ : in_loops_).shared, whole_.registers});
  }

  /// The slots beyond the user's stages that hide more of the memory's latency. They take only shared memory that no
  /// other block of the processor, no staged store and no second slot of an outer tile could use.
  int extra_slots(const Schedule& schedule, int64_t blocks) const {
    constexpr int64_t kMostSlots = 8;  // Of a ring, and in flight on a processor.
    constexpr double kLatenciesInFlight = 3;
    const int64_t resident =
        std::clamp<int64_t>(ceil_divide(blocks, target_.processors), 1, resident_blocks(schedule, in_loops_));
    // Threads that load for themselves pay for each slot in addresses, which other blocks' loads make needless.
    if (!may_deepen_ || (!schedule.teams && resident > 2)) return 0;
    const double step = std::max({loops_.matrix / steps_, loops_.arithmetic / steps_, load_cycles_});
    const int64_t spared = threads_ * kDoubleStagingBytesForEachThread + (schedule.tile_loop ? outer_bytes_ : 0);
    const auto gains_by_another = [&](int64_t slots) {
      const int64_t in_flight = (slots - 1) * resident;
      const int64_t bytes = bytes_with(slots + 1) + spared;
      return slots < std::min<int64_t>(kMostSlots, schedule.most_stages) && in_flight < kMostSlots &&
             static_cast<double>(in_flight) * step <
                 kLatenciesInFlight * static_cast<double>(target_.rates.memory_cycles) &&
             static_cast<double>(slots) < steps_ && bytes <= target_.shared_bytes &&
             blocks_in_shared_memory(bytes, target_) >= resident;
    };
    int extra = 0;
    while (gains_by_another(slots_of(schedule) + extra)) ++extra;
    return extra;
  }

 private:
  /// Of a block with one slot for each ring, if nothing in it reuses another's room.
  struct Needs {
    int64_t shared = 0;
    int64_t registers = 0;  ///< Of each of the user's threads.
  };

  Needs needs_of(const Stmt& stmt) const {
    int64_t bytes = 0;
    for (const Buffer& buffer : buffers_in(stmt)) bytes += buffer->scope == Scope::Fragment ? storage_bytes(buffer) : 0;
    const int64_t registers = bytes / kRegisterBytes / threads_ + RegisterBudget::kConsumerScalars;
    return {total_shared_bytes(stmt), std::min<int64_t>(registers, target_.max_registers)};
  }

  int64_t resident_blocks(const Schedule& schedule, const Needs& needs) const {
    const int64_t producers = schedule.teams ? producers_ : 0;
    const int64_t registers = needs.registers * threads_ + RegisterBudget::kComfortable * producers;
    const int64_t on_entry = registers_to_issue_ * (threads_ + producers);
    return std::max<int64_t>(
        1, std::min({schedule.teams ? RegisterBudget::kMostBlocks : int64_t{target_.max_processor_blocks},
                     blocks_in_shared_memory(needs.shared + (slots_of(schedule) - 1) * slot_bytes_, target_),
                     target_.max_processor_threads / (threads_ + producers),
                     target_.processor_registers / std::max(registers, on_entry)}));
  }

  void add(const Stmt& stmt, double times, bool is_pipelined, const Context& context) {
    (is_pipelined ? loops_ : rest_).add(effort_of(stmt, target_), times);
    if (is_pipelined && stmt.is<Copy, Parallel>() && !early_.contains(stmt.id()))
      late_bytes_ += loaded_bytes(stmt) * times;
    if (stmt.is<Parallel>()) return;
    if (stmt.is<For, While>()) times *= static_cast<double>(trips(stmt));
    if (const auto* loop = stmt.as<For>(); loop && loop->stages > 0) {
      stages_ = std::max(stages_, context.budget.slots(loop->stages));
      steps_ = std::max(steps_, times);
      const Needs needs = needs_of(stmt);
      in_loops_ = {std::max(in_loops_.shared, needs.shared), std::max(in_loops_.registers, needs.registers)};
      is_pipelined = true;
    }
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { add(inner, times, is_pipelined, context); }});
  }

  int64_t bytes_with(int64_t slots) const { return whole_.shared + (slots - 1) * slot_bytes_; }

  /// As many of the user's stages as fit.
  int64_t slots_of(const Schedule& schedule) const {
    int64_t slots = std::min(stages_, schedule.most_stages);
    while (slots > 1 && bytes_with(slots) > target_.shared_bytes) --slots;
    return slots;
  }

  const Target& target_;
  int threads_, producers_;
  Needs whole_, in_loops_;
  int64_t outer_bytes_;
  int64_t registers_to_issue_;
  bool gathers_, may_deepen_;
  int64_t slot_bytes_ = 0;
  bool loads_picked_tiles_ = false;
  int stages_ = 1;
  double steps_ = 1;
  double load_cycles_ = 0;   ///< Of one step.
  double saved_cycles_ = 0;  ///< Of those, by sharing.
  std::optional<Sharing> sharing_;
  double late_bytes_ = 0;  ///< What the user's threads load for themselves, in all steps.
  std::set<const void*> early_;
  Effort loops_, rest_;
};

}  // namespace

std::optional<Schedule> choose_schedule(const Launch& launch, const Producer& producer, const Context& context) {
  const Model model(launch, producer, context);
  const std::optional<int64_t> blocks = block_count(launch).constant();
  const auto candidates = std::span(kSchedules).first(kSchedules.size() - (model.sharing() ? 0 : 1));
  std::vector<double> cycles(candidates.size());
  const auto predict = [&](const Schedule& schedule) {
    // A dynamic grid is priced as a small one and as a large one.
    constexpr int64_t kManyWaves = 32;
    const int64_t few = context.target.processors;
    return blocks ? model.cycles(schedule, *blocks)
                  : std::sqrt(model.cycles(schedule, few) * model.cycles(schedule, few * kManyWaves));
  };
  std::ranges::transform(candidates, cycles.begin(), predict);
  size_t chosen = std::ranges::min_element(cycles) - cycles.begin();
  const bool suits_producer = contains<Gemm, MatrixMultiply>(launch.body) && model.covers_loads();
  // Blocks that are alone on their processors can keep their order by tickets.
  const bool keeps_order = model.loads_picked_tiles() && model.resident_blocks(kSchedules[0]) == 1;
  const size_t usual = !suits_producer ? 2 : model.loads_picked_tiles() && !keeps_order ? 1 : 0;
  const double least_gain = kSchedules[chosen].teams    ? (model.covers_loads() ? kLeastGain : kLeastGainBesideLoads)
                            : !suits_producer           ? kLeastGain
                            : model.wants_many_blocks() ? kTie
                                                        : kLeastGainWithoutProducer;
  if (cycles[chosen] > (1 - least_gain) * cycles[usual]) chosen = usual;
  const int forced = context.program.options.schedule;
  if (forced > 0) chosen = (forced - 1) % candidates.size();
  Schedule schedule = kSchedules[chosen];
  schedule.starts_in_order = keeps_order && !schedule.shares;
  schedule.extra_slots = model.extra_slots(schedule, blocks.value_or(INT32_MAX));
  // A tie goes to the rings, since the model takes blocks to hide each other's waits perfectly.
  const bool loses = forced == 0 && (1 - kTie) * cycles[chosen] > predict(kAsWritten);
  if (!producer.is_asked && (schedule.extra_slots == 0 || loses)) return std::nullopt;

  std::vector<std::string> others;
  for (size_t index = 0; index < candidates.size(); ++index) {
    if (index != chosen) others.push_back(text("{:.0f} with {}", cycles[index], kSchedules[index].name));
  }
  context.report.schedule.push_back({launch.where, "schedule", std::string(kSchedules[chosen].name),
                                     text("{:.0f} cycles predicted, against {}", cycles[chosen], join(others))});
  if (schedule.shares) schedule.sharing_axis = model.sharing().value().axis;
  schedule.resident_blocks = model.resident_blocks(schedule);
  return schedule;
}

}  // namespace tegula
