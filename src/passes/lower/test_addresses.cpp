// Lets a tensor that the kernel puts at an address move in vectors. No call can check that address, so each loop over
// such a tensor gets a second version, for when the address and the strides turn out to be aligned.
//
// Runs once barriers are placed, which then serve both versions.
#include "analysis/effects.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

struct Twin {
  Buffer tensor;
  Expr is_aligned;
};

Expr is_aligned(const Buffer& tensor, const Expr& address) {
  Expr aligned = equal(address % kVectorBytes, 0);
  const Exprs pitches = tensor->strides.empty() ? Exprs{tensor->shape.back(), 1} : tensor->strides;
  for (size_t axis = 0; axis < pitches.size() && tensor->shape.size() > 1; ++axis) {
    const Expr& pitch = pitches[axis];
    const int64_t run = kVectorBytes / bytes_of(tensor->type);
    if (!pitch.constant())
      aligned = both(aligned, axis + 1 == pitches.size() ? equal(pitch, 1) : equal(pitch % run, 0));
  }
  return aligned;
}

bool moves_vectors(const Stmt& stmt) {
  if (const auto* loop = stmt.as<Parallel>()) return loop->layout.value().slots() > 1;
  return stmt.is<For>() && stmt.as<For>()->kind == For::Kind::Vectorized;
}

class Tester {
 public:
  Stmt visit(const Stmt& stmt) {
    if (const auto* allocate = stmt.as<Allocate>(); allocate && allocate->address) {
      const Var address("address", DType::UInt64);
      const Buffer twin = changed(allocate->buffer, [](BufferNode& node) { node.alignment = kVectorBytes; });
      twins_[allocate->buffer] = {twin, is_aligned(twin, address)};
      return block({{Let{address, allocate->address}, stmt.where()},
                    {Allocate{allocate->buffer, address}, stmt.where()},
                    {Allocate{twin, address}, stmt.where()}});
    }
    BufferMap replacements;
    Expr aligned = boolean(true);
    for (const Buffer& buffer : moves_vectors(stmt) ? buffers_in(stmt) : BufferSet()) {
      if (!twins_.contains(buffer)) continue;
      replacements[buffer] = twins_.at(buffer).tensor;
      aligned = both(aligned, twins_.at(buffer).is_aligned);
    }
    if (replacements.empty()) return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return visit(inner); }});
    return when(aligned, replace_buffers(duplicate(stmt), replacements), stmt);
  }

 private:
  std::map<Buffer, Twin, BufferOrder> twins_;
};

}  // namespace

Launch test_addresses(Launch launch, const Context& context) {
  const auto places = [](const Stmt& stmt) { return stmt.is<Allocate>() && stmt.as<Allocate>()->address; };
  if (context.target.has(CopyInstruction::Vector) && any_of(launch.body, places))
    launch.body = Tester().visit(launch.body);
  return launch;
}

}  // namespace tegula
