#pragma once

#include <vector>

#include "ir/visit.h"

namespace tegula {

/// The root buffers that a statement or expression may read and write.
struct Effects {
  BufferSet reads;
  BufferSet writes;

  bool touches(const Buffer& buffer) const { return reads.contains(buffer) || writes.contains(buffer); }
  /// Whether a write here may change what `buffer` holds, through overlapping tensors too.
  bool clobbers(const Buffer& buffer) const;
  /// Whether it may if a call passes one tensor for two parameters, as it can to an elementwise kernel.
  bool clobbers_in_place(const Buffer& buffer) const;
  /// Whether the order of the two matters.
  bool conflicts(const Effects& other) const;
  void add(const Effects& other);
};

Effects effects_of(const Stmt& stmt);
Effects effects_of(const Expr& expr);

/// One access by one statement.
struct Access {
  enum class Kind : uint8_t { Read, Write, Atomic };

  Kind kind;
  Buffer buffer;  ///< Perhaps a view.
  Exprs starts;   ///< With `extents`, the box that it stays within; both empty for "anywhere".
  Shape extents;
};

/// The accesses of `stmt` itself, loads in its expressions included, but not those of statements inside it.
std::vector<Access> own_accesses(const Stmt& stmt);

/// Whether the kernel can tell its threads apart or makes them meet: by their index, shuffles, teams or phase barriers.
bool names_threads(const Launch& launch);

}  // namespace tegula
