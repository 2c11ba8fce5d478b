// Operations that move a box of elements, and the rules that give the box its extents.
#pragma once

#include "builder/buffers.h"
#include "builder/layouts.h"

namespace tegula::builder {

struct CopyOptions {
  std::optional<ThreadLayout> layout;
  int coalesced_width = 0;
  bool allow_bulk = true;
  Eviction eviction = Eviction::Normal;
};

void copy(Builder& builder, const Operand& from, const Operand& to, const CopyOptions& options = {});
/// A copy between global and shared memory that nothing waits for. A load needs a barrier.
void start_bulk_copy(Builder& builder, const Operand& from, const Operand& to, const std::optional<Operand>& barrier,
                     Eviction eviction);
/// The same, once for each `group_threads` consecutive threads if those groups name different boxes. Without that
/// number, all threads are one group. If `arrives`, the first of each group starts its load, and then arrives.
void start_bulk_copies(Builder& builder, const Operand& from, const Operand& to, const std::optional<Operand>& barrier,
                       Eviction eviction, std::optional<int> group_threads, bool arrives);
void fill(Builder& builder, const Operand& to, const Expr& value);
void transpose(Builder& builder, const Operand& from, const Operand& to);

struct Convolution {
  Expr kernel, stride, dilation, pad;
};

/// Fills `columns` with one tile of the patch matrix of an NHWC image.
void im2col(Builder& builder, const Operand& image, const Operand& columns, const Expr& row_step,
            const Expr& column_step, const Convolution& convolution);

/// One atomic access. Gives the old value if `wants_previous`, else null. `value` is null for a load.
Expr atomic(Builder& builder, Atomic::Kind kind, const Operand& point, const Expr& value, MemoryOrder order,
            bool wants_previous);
/// An atomic on each element of a box, with `copy`'s extents. Without `from`, each takes `value`.
void atomic_tile(Builder& builder, Atomic::Kind kind, const Operand& to, const std::optional<Operand>& from,
                 const Expr& value, MemoryOrder order, const CopyOptions& options);
/// Adds `count` consecutive elements, given the first on each side.
void atomic_run(Builder& builder, const Operand& to, const Operand& from, int count);

/// Serial loops over `extents`, in each thread.
Stmt serial_nest(const Exprs& extents, const std::function<Stmt(const Exprs&)>& body, const SourceLocation& where);
/// The element `distance` further along the last axis from the first one of `operand`, in a run of `count`.
Element element_in_run(Builder& builder, const Operand& operand, int distance, int count);

}  // namespace tegula::builder
