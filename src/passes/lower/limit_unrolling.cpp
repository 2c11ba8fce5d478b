// A device's compiler takes minutes over code that is unrolled many thousand times. So such loops stay loops, and the
// arrays that they index lie in the thread's memory: slow, but right. Only a matrix unit's arrays must be registers.
#include <algorithm>

#include "analysis/effects.h"
#include "passes/lower/lowering.h"

namespace tegula {
namespace {

/// Of any one statement. It is four times the registers that a thread can have.
constexpr int64_t kMostCopies = 1024;
/// CUDA's limit on a thread's memory.
constexpr int64_t kLargestArray = 512 << 10;

/// The arrays that matrix instructions name.
BufferSet matrix_arrays(const Stmt& body) {
  BufferSet arrays;
  walk(body, [&](const Stmt& stmt) {
    if (!stmt.is<MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply, TensorMove>()) return;
    visit_fields(stmt, {.buffer = [&](const Buffer& buffer) {
                   if (buffer->scope == Scope::Local) arrays.insert(root(buffer));
                 }});
  });
  return arrays;
}

void check_size(const Buffer& array, bool is_matrix, const Target& target, const SourceLocation& statement) {
  const SourceLocation& where = array->where ? array->where : statement;
  const int64_t elements = volume(constant_shape(array)) / (array->tiles ? target.warp_size : 1);
  if (is_matrix && elements * bytes_of(array->type) > kMostCopies * 4) {
    throw UnsupportedError(where, "each thread needs {} bytes of registers for `{}`, but the limit is {}",
                           elements * bytes_of(array->type), array->name, kMostCopies * 4)
        .hint("use a smaller tile, or more threads");
  }
  if (const int64_t most = std::max(kLargestArray, target.shared_bytes); !is_matrix && storage_bytes(array) > most) {
    throw UnsupportedError(where, "each thread needs {} bytes for `{}`, but the limit is {}", storage_bytes(array),
                           array->name, most)
        .hint("work through it in smaller tiles");
  }
}

bool picks_registers(const For& loop, const BufferSet& arrays) {
  bool found = false;
  rewrite_elements(loop.body, [&](const Element& element) {
    found = found || (arrays.contains(root(element.buffer)) && uses(element.indices.front(), loop.variable));
    return element;
  });
  return found;
}

/// Raises `copies` to the most that unrolling makes of any statement in the result.
Stmt limit(const Stmt& stmt, const BufferSet& arrays, int64_t& copies) {
  int64_t inside = 1;
  Stmt result = map_fields(stmt, {.stmt = [&](const Stmt& inner) { return limit(inner, arrays, inside); }});
  if (const auto* loop = stmt.as<For>()) {
    const int64_t factor = loop->unroll == For::kUnrollFully ? loop->extent.constant().value_or(1) : loop->unroll;
    if (factor > std::max<int64_t>(kMostCopies / inside, 1) && !picks_registers(*loop, arrays)) {
      result = result.with(&For::unroll, 1);
    } else {
      inside = std::min(inside * std::clamp<int64_t>(factor, 1, kMostCopies), kMostCopies);
    }
  }
  copies = std::max(copies, inside);
  return result;
}

}  // namespace

Stmt limit_unrolling(const Stmt& body, const Target& target) {
  const BufferSet arrays = matrix_arrays(body);
  walk(body, [&](const Stmt& stmt) {
    const auto* allocate = stmt.as<Allocate>();
    if (allocate && !allocate->address)
      check_size(allocate->buffer, arrays.contains(allocate->buffer), target, stmt.where());
  });
  int64_t copies = 1;
  return limit(body, arrays, copies);
}

}  // namespace tegula
