// Shorthand for writing lowered programs by hand.
#pragma once

#include "emit/emit.h"
#include "ir/loops.h"

namespace tegula {

template <class Node>
Stmt at_line(int line, Node node) {
  return {std::move(node), {std::make_shared<const std::string>("kernel.py"), line}};
}

inline Element placed(const Buffer& buffer, const Expr& offset = 0) { return {buffer, {offset}, true}; }

/// A shared buffer after those that `launch` already has.
inline Buffer add_shared(Launch& launch, std::string name, DType type, const Shape& shape, int swizzle_bytes = 0,
                         const std::vector<int>& arrivals = {}) {
  Buffer buffer = changed(make_buffer(std::move(name), type, Scope::Shared, shape), [&](BufferNode& node) {
    node.placement.swizzle_bytes = swizzle_bytes;
    node.offset = round_up(launch.shared_bytes, node.placement.alignment());
    node.arrivals = arrivals;
  });
  launch.shared_bytes = buffer->offset + storage_bytes(buffer);
  return buffer;
}

inline Artifact emit_launch(const Launch& launch, const std::vector<Buffer>& tensors, const Target& target) {
  Program program{.name = "test", .launches = {launch}};
  for (const Buffer& tensor : tensors) program.parameters.push_back({tensor});
  return emit(program, target);
}

}  // namespace tegula
