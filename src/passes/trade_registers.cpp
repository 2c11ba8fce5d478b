// Decides how many blocks of a kernel with a producer team share a processor, and moves the registers that the
// producer does not need to the consumers. Runs once the shared memory and the fragments' sizes are known.
#include <algorithm>

#include "ir/visit.h"
#include "passes/passes.h"

namespace tegula {
namespace {

constexpr int kRegisterStep = 8;
constexpr int kFewestRegisters = 24;
constexpr int kProducerRegisters = 40;
/// For addresses, counters and the values in flight between fragments.
constexpr int kScalarRegisters = 56;
constexpr int kMostBlocks = 4;

/// An estimate: all the fragments of the most demanding loop that reads a ring are taken to be live at once.
int64_t registers_needed(const Stmt& consumer) {
  int64_t most = 0;
  walk(consumer, [&](const Stmt& stmt) {
    if (!stmt.is<For>() || stmt.as<For>()->stages == 0) return;
    int64_t bytes = 0;
    for (const Buffer& buffer : buffers_in(stmt)) {
      if (buffer->layout) bytes += buffer->layout->slots() * bytes_of(buffer->type);
      if (buffer->scope == Scope::Local) bytes += storage_bytes(buffer);
    }
    most = std::max(most, bytes / 4);
  });
  return most + kScalarRegisters;
}

int round_down(int registers) { return registers / kRegisterStep * kRegisterStep; }

}  // namespace

Launch trade_registers(Launch launch, const Context& context) {
  const Target& target = context.target;
  if (launch.threads > target.max_threads) {
    throw UnsupportedError(launch.where, "the kernel has {} threads, but {} allows {}", launch.threads, target.name,
                           target.max_threads);
  }
  if (target.register_group == 0 || !contains<RingStep>(launch.body) || launch.threads % target.register_group != 0)
    return launch;
  const Stmts teams = statements_of(launch.body);
  const Team& producer = *teams.front().as<Team>();
  const Team& consumer = *teams.back().as<Team>();
  if (producer.count != target.register_group) return launch;

  const int most = round_down(target.max_registers) - kRegisterStep;
  const auto at_entry = [&](int blocks) { return round_down(target.processor_registers / (blocks * launch.threads)); };
  const auto after_trade = [&](int blocks, int kept) {
    return std::min(most, round_down((at_entry(blocks) * launch.threads - kept * producer.count) / consumer.count));
  };
  const int64_t needed = registers_needed(consumer.body);
  const int64_t room = target.processor_shared_bytes / (launch.shared_bytes + target.reserved_shared_bytes);
  auto blocks = static_cast<int>(std::min<int64_t>({kMostBlocks, room, target.max_processor_threads / launch.threads}));
  while (blocks > 1 && after_trade(blocks, kProducerRegisters) < needed) --blocks;
  launch.blocks_per_processor = blocks;

  const int kept = after_trade(blocks, kProducerRegisters) >= needed ? kProducerRegisters : kFewestRegisters;
  const int taken = after_trade(blocks, kept);
  if (taken <= at_entry(blocks)) return launch;
  launch.body = block({teams.front().with(&Team::registers, kept), teams.back().with(&Team::registers, taken)});
  context.report.schedule.push_back({launch.where, "registers", text("{} for consumers, {} for producers", taken, kept),
                                     text("{} block{} on each processor", blocks, blocks == 1 ? "" : "s")});
  return launch;
}

}  // namespace tegula
