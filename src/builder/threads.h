// What single threads and warps do: exchanges, barriers, printing and random numbers.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// Whether `variable` is in `expr` other than in the index of a load, whose value may be the same at every index.
bool uses_outside_loads(const Expr& expr, const Expr& variable);
bool depends_on_thread(Builder& builder, const Expr& value);
/// `value` in a form without the thread index, if the threads of the current block agree on it; else null.
Expr if_agreed(Builder& builder, const Expr& value);
/// `value` in a form without the thread index. Refuses one that differs between the threads of the current block.
Expr agreed(Builder& builder, const Expr& value, std::string_view role, const SourceLocation& where);

/// Only the lanes in `mask` need take part.
Expr shuffle(Builder& builder, Shuffle::Kind kind, const Expr& value, const Expr& lane, int width,
             const Expr& mask = -1);
/// Every lane gets the result.
Expr warp_reduce(Builder& builder, Combiner combiner, const Expr& value);
/// If `threads` is given, that is how many the user expects to meet.
void synchronize(Builder& builder, Barrier::Span span, std::optional<int> threads);

Buffer allocate_barriers(Builder& builder, const std::string& name, const std::vector<int>& arrivals);
Element barrier_at(Builder& builder, const Operand& operand, std::string_view operation);
void arrive(Builder& builder, const Operand& barrier);
void await_phase(Builder& builder, const Operand& barrier, const Expr& parity);
void wait_for_queue(Builder& builder, Queue queue, int pending);

/// c += the dot product of the four 8-bit integers that start at a and at b.
void dot_four(Builder& builder, const Operand& a, const Operand& b, const Operand& c);

/// `value` may be null.
void print_value(Builder& builder, const std::string& message, const Expr& value);
/// One line for each element.
void print_elements(Builder& builder, const std::string& message, const Operand& operand);

/// Starts this thread's Philox4x32-10 stream. A null `sequence` stands for the thread's number in the grid.
void seed_generator(Builder& builder, const Expr& seed, const Expr& sequence, const Expr& offset);
/// The stream's next UInt32.
Expr random_bits(Builder& builder);
/// A Float32 or Float64: uniform in (0, 1], or standard normal.
Expr random_real(Builder& builder, DType type, bool normal);

}  // namespace tegula::builder
