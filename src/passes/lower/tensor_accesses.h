// The accesses to global tensors of a body whose tiles have been lowered.
#pragma once

#include <vector>

#include "ir/stmt.h"

namespace tegula {

struct TensorAccess {
  enum class Kind : uint8_t { Load, Store, Update, Bulk };

  Kind kind;
  Element element;  ///< The first that it touches.
  int64_t count;    ///< Of the elements that one thread moves at a time; for Bulk, those of the whole box.
  int64_t times;    ///< How often it is likely to run in one block.
  SourceLocation where;
};

/// In program order.
std::vector<TensorAccess> tensor_accesses(const Stmt& body);

}  // namespace tegula
