// Source of the user's own, in the target's language, and calls into it.
#pragma once

#include <optional>
#include <variant>

#include "builder/buffers.h"

namespace tegula::builder {

/// The address of the first element of `start`.
struct Pointer {
  Operand start;
  bool writes = true;
};

/// The point that lies `offset` elements after the start of `operand`, once its last `dropped` indices are made 0.
Operand moved_start(Builder& builder, Operand operand, size_t dropped, const Expr& offset);

void import_source(Builder& builder, const std::string& source);
/// Gives what the function returns as a `type`, or null without one.
Expr call_foreign(Builder& builder, const std::string& symbol,
                  const std::vector<std::variant<Expr, Pointer>>& arguments, std::optional<DType> type);
/// Makes the open launch run the CUDA kernel `entry` of `source`, on the program's tensors and dynamic sizes.
void call_source_kernel(Builder& builder, const std::string& source, const std::string& entry);

}  // namespace tegula::builder
