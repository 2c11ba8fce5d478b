// The parts of a schedule that the user writes out: asynchronous copies, named barriers and register counts.
#pragma once

#include "builder/copies.h"

namespace tegula::builder {

/// Starts a block whose copies from global to shared memory join Queue::Loads, so that they need a wait.
void open_asynchronous(Builder& builder);
/// A copy from global to shared memory that is one group of Queue::Loads.
void start_copy(Builder& builder, const Operand& from, const Operand& to, const CopyOptions& options);
/// The running thread starts to copy `count` consecutive elements, or zeros unless `valid`.
void start_run(Builder& builder, const Operand& from, const Operand& to, int count, const Expr& valid);
void commit_queue(Builder& builder, Queue queue);
/// The running thread starts a bulk load, of whose bytes the user has told the barrier. If it is `swizzled`,
/// the tile must have a layout that says so.
void start_expected_load(Builder& builder, const Operand& from, const Operand& to, const Operand& barrier,
                         Eviction eviction, bool swizzled);

/// Tells a phase barrier to expect more bytes. If `counts`, the thread then arrives.
void expect_bytes(Builder& builder, const Operand& barrier, int64_t bytes, bool counts);
/// The thread arrives when the asynchronous copies that it has started are done.
void arrive_after_loads(Builder& builder, const Operand& barrier);
/// Counts the running threads at the barrier `key`, which ends a round for each `threads` of them.
void meet_by_name(Builder& builder, const Expr& key, int threads, bool waits);

/// A hint that the threads which run here should have this many registers each.
void ask_for_registers(Builder& builder, int registers);

}  // namespace tegula::builder
