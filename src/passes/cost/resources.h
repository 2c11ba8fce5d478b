// How many registers and how much shared memory a launch needs.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// The registers that a thread needs, besides scalars, if all large fragments and local arrays of `stmt` are live.
int64_t array_registers(const Stmt& stmt);

/// The fewest on entry with which the device's compiler accepts the GEMMs of `stmt`: it counts an instruction's
/// operands against those, whatever a team trades later.
int registers_to_issue(const Stmt& stmt);

/// What a pass that spends shared memory should leave for barriers and for one staged box of each warp.
constexpr int64_t kStagingBytesForEachThread = 72;
/// The same with two boxes, which is all that a store can use.
constexpr int64_t kDoubleStagingBytesForEachThread = 136;

/// The shared memory that `stmt` needs if no buffer reuses another's.
int64_t total_shared_bytes(const Stmt& stmt);
/// How many blocks that each need `bytes` of it fit one processor.
int64_t blocks_in_shared_memory(int64_t bytes, const Target& target);

/// For a launch whose planned shared memory is more than the target has: names the largest buffers.
UnsupportedError out_of_shared_memory(const Launch& launch, const Target& target);

/// How a processor's registers divide between the two teams of `form_teams`.
struct RegisterBudget {
  static constexpr int kStep = Target::kRegisterStep;
  static constexpr int64_t kMostBlocks = 4;  ///< That share a processor.
  static constexpr int kFewest = 24;
  static constexpr int kComfortable = 40;      ///< For a producer.
  static constexpr int kConsumerScalars = 32;  ///< For addresses, counters and values in flight.

  int consumers = 0;
  int producers = 0;
  const Target& target;

  /// Empty unless the launch has those teams and they can trade registers.
  static std::optional<RegisterBudget> of(const Launch& launch, const Target& target);

  /// For each thread, when `blocks` blocks share a processor.
  int at_entry(int blocks) const;
  /// For each consumer, once each producer has given up all but `kept`.
  int after_trade(int blocks, int kept) const;
};

}  // namespace tegula
