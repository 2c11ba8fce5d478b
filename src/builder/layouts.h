// The layouts that users write as functions of an index.
#pragma once

#include "builder/builder.h"

namespace tegula::builder {

/// T.Layout: a one-to-one function from an index to coordinates in another box.
struct MemoryLayout {
  Shape shape;
  std::vector<Var> axes;
  Exprs coordinates;
  Shape extents;  ///< Each coordinate's largest value plus 1.

  /// Finds the extents, and refuses a function that is not one to one.
  static MemoryLayout traced(const Shape& shape, const std::vector<Var>& axes, const Exprs& coordinates,
                             const SourceLocation& where);
  /// Row-major order, with its 16-byte chunks permuted within rows of `swizzle_bytes` as Placement says. Without that
  /// number, the widest swizzle that fits.
  static MemoryLayout swizzled(const Buffer& buffer, std::optional<int> swizzle_bytes, const SourceLocation& where);

  Exprs at(const Exprs& index, const SourceLocation& where) const;
  /// The row-major position of the coordinates, as a function of the index.
  IndexMap flattened() const;
};

/// T.Fragment: the thread and the slot of each copy of each element.
struct ThreadLayout {
  Shape shape;
  int64_t replicas = 1;
  std::vector<int32_t> thread;  ///< At `element * replicas + replica`, as is `slot`.
  std::vector<int32_t> slot;

  /// `axes` has one more variable than `shape` has extents: the replica. With no `slot`, a thread's elements take its
  /// slots in row-major order. Refuses a function that puts two things in one place.
  static ThreadLayout traced(const Shape& shape, int64_t replicas, const std::vector<Var>& axes, const Expr& thread,
                             const Exprs& slot, const SourceLocation& where);

  int threads() const;
  ThreadLayout replicated(int64_t copies, const SourceLocation& where) const;
  ThreadLayout repeated(const Shape& counts, bool on_threads, bool last_axis_fastest,
                        const SourceLocation& where) const;
  /// Each element keeps its row-major position.
  ThreadLayout reshaped(const Shape& extents, const SourceLocation& where) const;
  /// The thread of replica 0.
  Expr thread_at(const Exprs& index, const SourceLocation& where) const;
  /// The layout of the corner that has these extents. Refuses one that does not cover them, or that needs more than
  /// `available` threads. `role` names it in those errors.
  Layout fitted(const Shape& extents, int available, std::string_view role, const SourceLocation& where) const;
};

/// Refuses a layout's shape that differs in rank from `extents` or is smaller.
void check_cover(const Shape& shape, const Shape& extents, std::string_view role, const SourceLocation& where);
/// Binds the iterations of `loop` to the threads that run the builder's current block.
void apply_loop_layout(Builder& builder, Parallel& loop, const ThreadLayout& layout, const SourceLocation& where);

}  // namespace tegula::builder
