// Gives every GEMM a whole fragment to accumulate in, and operands that are on the chip. What the user wrote otherwise
// is copied there and back; operands in global memory arrive a slice of K at a time, in a pipelined loop,
// unless the target reads them where they are.
#include <algorithm>

#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/select/select.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/sparse_operands.h"

namespace tegula {
namespace {

constexpr int64_t kSliceBytes = 128;
constexpr int kStages = 3;

Region slice_of_k(Region operand, bool k_is_last, const Expr& start, int64_t length) {
  const size_t axis = operand.extents.size() - (k_is_last ? 1 : 2);
  operand.starts[axis] = operand.starts[axis] + start;
  operand.extents[axis] = length;
  return operand;
}

Stmt slice_global_operands(const Stmt& stmt, const Target& target) {
  const Gemm& gemm = *stmt.as<Gemm>();
  if (gemm.a.buffer->scope != Scope::Global && gemm.b.buffer->scope != Scope::Global) return stmt;
  if (gemm.pattern) {
    Gemm dense = gemm;
    const Stmt expansion = expand_sparse_operand(dense, stmt.where());
    return block({expansion, slice_global_operands({std::move(dense), stmt.where()}, target)});
  }
  const auto product = [&](const Expr& start, int64_t length, const Expr& clear) {
    Gemm part = gemm;
    part.a = slice_of_k(gemm.a, !gemm.transpose_a, start, length);
    part.b = slice_of_k(gemm.b, gemm.transpose_b, start, length);
    part.clear = clear;
    part.user_waits = false;
    Stmts steps;
    for (Region* operand : {&part.a, &part.b}) {
      if (operand->buffer->scope != Scope::Global || target.global_operands) continue;
      steps.push_back(stage(*operand, Scope::Shared, stmt.where()));
    }
    steps.emplace_back(std::move(part), stmt.where());
    return block(steps);
  };
  if (target.global_operands) {
    // An odd end of K is split off, so that the rest suits the best unit.
    const int64_t step = target.units.empty() ? 1 : target.units.front()->k;
    const int64_t even = gemm.k() / step * step;
    if (even == 0 || even == gemm.k()) return product(0, gemm.k(), gemm.clear);
    return block({product(0, even, gemm.clear), product(even, gemm.k() - even, boolean(false))});
  }
  const int64_t length = kSliceBytes / bytes_of(gemm.a.buffer->type);
  const int64_t slices = gemm.k() / length;
  if (slices < 2) return product(0, gemm.k(), gemm.clear);
  const Stmt loop =
      repeat("k", slices, [&](const Expr& k) { return product(k * length, length, both(gemm.clear, equal(k, 0))); });
  const int64_t rest = gemm.k() % length;
  return block({loop.with(&For::stages, kStages), rest ? product(slices * length, rest, boolean(false)) : Stmt()});
}

/// The type to sum in: the accumulator's own, unless it is narrow and either lies in memory or suits no unit.
DType sum_type(const Gemm& gemm, const Target& target) {
  const DType type = gemm.c.buffer->type;
  if (bits_of(type) >= 32) return type;
  const MatrixUnit::Types types{gemm.a.buffer->type, gemm.b.buffer->type, type};
  const bool native = std::ranges::any_of(target.units, [&](const MatrixUnit* unit) { return accepts(*unit, types); });
  if (native && gemm.c.buffer->scope == Scope::Fragment) return type;
  return is_float(type) ? DType::Float32 : DType::Int32;
}

}  // namespace

Launch stage_operands(Launch launch, const Context& context) {
  launch.body = rewrite_each<Gemm>(launch.body, [&](const Gemm& gemm, const Stmt& stmt) {
    const Buffer& c = gemm.c.buffer;
    if (c->scope == Scope::Tensor) return stmt;
    const DType type = sum_type(gemm, context.target);
    const bool is_operand = root(gemm.a.buffer) == root(c) || root(gemm.b.buffer) == root(c);
    if (is_plain_fragment(gemm.c) && type == c->type && !is_operand) return slice_global_operands(stmt, context.target);
    const Buffer sums = make_buffer(c->name + "_sums", type, Scope::Fragment, {gemm.m(), gemm.n()}, stmt.where());
    return rewrite_each<Gemm>(accumulate_in(sums, stmt), [&](const Gemm&, const Stmt& inner) {
      return slice_global_operands(inner, context.target);
    });
  });
  return launch;
}

}  // namespace tegula
