// Tensor memory as the user names it, and the products that tell their end through a phase barrier.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// A shared buffer that a target with tensor memory keeps there.
Buffer allocate_in_tensor_memory(Builder& builder, const std::string& name, DType type, const Exprs& shape);
/// Counts one arrival for the team, once the products that it has started are done.
void arrive_after_products(Builder& builder, const Operand& barrier);

}  // namespace tegula::builder
