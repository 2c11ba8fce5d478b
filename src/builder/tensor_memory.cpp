#include "builder/tensor_memory.h"

#include "builder/threads.h"

namespace tegula::builder {

Buffer allocate_in_tensor_memory(Builder& builder, const std::string& name, DType type, const Exprs& shape) {
  Buffer buffer = changed(allocate(builder, name, type, Scope::Shared, shape),
                          [](BufferNode& node) { node.asks_for_tensor_memory = true; });
  builder.top().buffers.insert(buffer);
  return buffer;
}

void arrive_after_products(Builder& builder, const Operand& barrier) {
  constexpr std::string_view kOperation = "T.tcgen05_mma_arrive";
  builder.require_team(kOperation);
  builder.emit({Arrive{.barrier = barrier_at(builder, barrier, kOperation), .after_products = true}, builder.where});
}

}  // namespace tegula::builder
