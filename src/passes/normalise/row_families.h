// Finds the loops along long rows that all miss a vector's boundary by the same number of elements.
#pragma once

#include "ir/visit.h"
#include "passes/shared/context.h"

namespace tegula {

/// A Parallel, Copy or Fill whose last axis runs along such rows.
struct RowLoop {
  Stmt original;
  Parallel loop;                 ///< With the names that its body binds to indices written out.
  Expr head;                     ///< The elements of a row before its first boundary.
  bool touches_tensors = false;  ///< Along the rows.
};

/// Loops, and the fragments in which each iteration of theirs has an element. Nothing else touches those.
struct RowFamily {
  std::vector<RowLoop> loops;
  BufferSet fragments;
  int64_t vector = 1;  ///< In elements.
};

std::vector<RowFamily> find_row_families(const Launch& launch, const Context& context);

}  // namespace tegula
