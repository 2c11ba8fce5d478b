#include "passes/shared/flags.h"

#include "target/target.h"

namespace tegula {

/// What a raised flag holds. No 64 bits in a fresh workspace are likelier to equal it than two hashes are to collide.
constexpr int64_t kRaised = 0x5be0'9d47'c3a1'68f3;

Buffer make_workspace(const std::string& name, DType type, const Shape& shape) {
  return changed(make_buffer(name, type, Scope::Global, shape), [&](BufferNode& node) {
    node.alignment = kVectorBytes;
    node.small = volume(shape) <= INT32_MAX;
  });
}

Buffer make_flags(int64_t count) { return make_workspace("flags", DType::Int64, {count}); }

Stmt raise_flag(const Element& flag, const SourceLocation& where) {
  return {Atomic{Atomic::Kind::Store, flag, kRaised, {}, MemoryOrder::Release}, where};
}

Stmt await_flag(const Element& flag, const SourceLocation& where) {
  const Var seen("seen", DType::Int64);
  const Stmt poll = block({{Atomic{Atomic::Kind::Load, flag, {}, seen, MemoryOrder::Acquire}, where},
                           when(equal(seen, kRaised), {Jump{}, where})});
  return {While{boolean(true), poll}, where};
}

Stmt lower_flag(const Element& flag, const SourceLocation& where) {
  return {Atomic{Atomic::Kind::Store, flag, integer(0, DType::Int64)}, where};
}

}  // namespace tegula
