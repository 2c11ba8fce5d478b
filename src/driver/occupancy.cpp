#include "driver/occupancy.h"

#include <algorithm>

#include "ir/visit.h"
#include "passes/cost/resources.h"
#include "passes/shared/block_order.h"

namespace tegula {
namespace {

/// The blocks that a processor should be asked to hold; 0 if more than now are out of reach, or of no use.
int more_blocks(const Launch& launch, const Report::Resources& used, const Target& target) {
  // Beyond this part of the registers, the compiler would have to spill.
  constexpr double kLeastKept = 0.7;
  const bool is_decided =
      launch.blocks_per_processor > 1 || used.threads != launch.threads || contains<Team>(launch.body);
  if (is_decided || used.registers == 0 || used.spilled_bytes != 0) return 0;
  const int64_t threads = round_up(launch.threads, target.warp_size);
  const int64_t blocks = target.processor_registers / (threads * round_up(used.registers, Target::kRegisterStep));
  const auto gains = [&](int64_t wanted) {
    const int64_t allowed = target.registers_on_entry(wanted * threads) / Target::kRegisterStep * Target::kRegisterStep;
    return wanted > blocks && static_cast<double>(allowed) >= kLeastKept * used.registers &&
           blocks_in_shared_memory(used.shared_bytes, target) >= wanted &&
           block_count(launch).constant().value_or(INT64_MAX) > blocks * target.processors;
  };
  // A thread with so few registers has few loads in flight, and only a full processor then keeps the memory busy.
  const int64_t most = std::min<int64_t>(target.max_processor_threads / threads, target.max_processor_blocks);
  if (gains(most)) return static_cast<int>(most);
  // Without products, a kernel mostly waits for memory, and gains by blocks until the processor is half full.
  const bool is_short = contains<Gemm, MatrixMultiply>(launch.body)
                            ? blocks * threads < target.rates.busy_threads
                            : 2 * blocks * threads <= target.max_processor_threads;
  for (int64_t wanted = std::min(most, std::max(blocks + 1, blocks * 4 / 3)); is_short && wanted > blocks; --wanted) {
    if (gains(wanted)) return static_cast<int>(wanted);
  }
  return 0;
}

}  // namespace

Compiled with_most_blocks(const Program& program, const std::function<Compiled(const Program&)>& compile) {
  Compiled free = compile(program);
  const std::vector<Report::Resources>& before = free.lowered.report.launches;
  if (before.size() != program.launches.size()) return free;  // The passes have added one.
  Program tighter = program;
  std::vector<Report::Entry> entries;
  for (size_t index = 0; index < before.size(); ++index) {
    Launch& launch = tighter.launches[index];
    const int blocks = more_blocks(launch, before[index], free.lowered.target);
    if (blocks == 0) continue;
    launch.blocks_per_processor = blocks;
    entries.push_back({launch.where, "registers", text("few enough for {} blocks on each processor", blocks),
                       text("the compiler would have taken {}", before[index].registers)});
  }
  if (entries.empty()) return free;

  Compiled held;
  try {
    held = compile(tighter);
  } catch (const Error&) {  // One instruction may need more registers than are left.
    return free;
  }
  Report& report = held.lowered.report;
  const auto slows_products = [](const Report& one) {
    return one.compiler_log.find("Potential Performance Loss") != std::string::npos;
  };
  if (!std::ranges::equal(report.launches, before, {}, &Report::Resources::spilled_bytes,
                          &Report::Resources::spilled_bytes) ||
      slows_products(report) != slows_products(free.lowered.report)) {
    return free;
  }
  std::ranges::copy(entries, std::back_inserter(report.schedule));
  held.cache.hit = held.cache.hit && free.cache.hit;
  return held;
}

}  // namespace tegula
