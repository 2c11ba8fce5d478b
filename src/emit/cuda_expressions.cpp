// The expressions that CUDA spells in its own way.
#include <algorithm>
#include <limits>

#include "emit/cuda_printer.h"

namespace tegula {
namespace {

constexpr int64_t kLongTest = 16;

/// A float is NaN, or no less than this.
double least_of(const Expr& value) {
  if (value->op == Op::Real) return value->real;
  if (value->op == Op::Add) return least_of(value->operands[0]) + least_of(value->operands[1]);
  const bool is_magnitude =
      value->op == Op::Call &&
      (value->function == Function::Exp || value->function == Function::Exp2 || value->function == Function::Abs);
  return is_magnitude ? 0 : -std::numeric_limits<double>::infinity();
}

/// One that has a register to itself widens by a shift, which either of two arithmetic units can run.
bool is_lone_bfloat16(const Expr& value) {
  if (value->type != DType::BFloat16) return false;
  if (value->op == Op::Select) return is_lone_bfloat16(value->operands[1]);
  return value->op == Op::Load && (value->buffer->scope == Scope::Global || value->buffer->scope == Scope::Shared);
}

/// Taken after widening it is free, since an instruction on floats can drop an operand's sign.
bool is_narrow_magnitude(const Expr& value) {
  return value->op == Op::Call && value->function == Function::Abs &&
         (value->type == DType::Float16 || value->type == DType::BFloat16);
}

/// Whether it is arithmetic on indices that does no harm where an earlier test has failed.
bool is_harmless(const Expr& expr) {
  if (expr->op == Op::Variable || expr->op == Op::Integer) return true;
  const bool by_constant = expr->operands.size() == 2 && expr->operands[1].constant().value_or(0) > 0;
  const bool is_total = expr->op == Op::Less || expr->op == Op::LessEqual || expr->op == Op::And ||
                        expr->op == Op::Add || expr->op == Op::Subtract || expr->op == Op::Multiply;
  return !expr->reads_memory && expr->op != Op::Call && (by_constant || is_total) &&
         std::ranges::all_of(expr->operands, is_harmless);
}

/// If `expr` is max(min(x, c), 0) in Int32, with a constant c above 0, then x and c.
Exprs clamp_ending_at_zero(const Expr& expr) {
  if (expr->op != Op::Max || expr->type != DType::Int32) return {};
  const size_t zero = expr->operands[0].is(0) ? 0 : 1;
  const Expr& inner = expr->operands[1 - zero];
  if (!expr->operands[zero].is(0) || inner->op != Op::Min) return {};
  const size_t limit = inner->operands[0].constant() ? 0 : 1;
  if (inner->operands[limit].constant().value_or(0) <= 0) return {};
  return {inner->operands[1 - limit], inner->operands[limit]};
}

}  // namespace

Printer::Code CudaPrinter::spell(const Expr& expr) {
  if (const Exprs clamp = clamp_ending_at_zero(expr); !clamp.empty()) {
    // For Hopper, ptxas 13.0 would fuse max(min(x, c), 0) and a test for c into one VIMNMX.RELU. NVIDIA reports that it
    // miscompiles that instruction, and a grouped GEMM with it gave wrong values.
    return {text("tg::min(tg::max({}, 0), {})", print(clamp[0]), print(clamp[1]))};
  }
  // NVRTC would branch around the second test, and then share none of its arithmetic with the next element's.
  if (expr->op == Op::And && expr->operands[1]->size >= kLongTest && is_harmless(expr->operands[1])) {
    // Earlier tests tend to be those of outer loops, and joined first they are shared as well.
    if (const Expr& rest = expr->operands[1]; rest->op == Op::And)
      return code(both(both(expr->operands[0], rest->operands[0]), rest->operands[1]));
    const std::string first = print(expr->operands[0], Level::Prefix);
    return {text("bool({} & {})", first, print(expr->operands[1], Level::Prefix))};
  }
  if (expr->op == Op::Divide && expr->type != DType::Float64) {
    const Expr dividend = cast(DType::Float32, expr->operands[0]);
    const Expr divisor = cast(DType::Float32, expr->operands[1]);
    if (expr->type != DType::Float32) return code(cast(expr->type, dividend / divisor));
    const std::string first = print(dividend);
    return {text("tg::divide({}, {}{})", first, print(divisor), least_of(divisor) >= 1 ? ", true" : "")};
  }
  if ((expr->op == Op::BitOr || expr->op == Op::BitXor) && expr->type == DType::UInt32 &&
      expr->operands[1].constant()) {
    if (const Expr& masked = expr->operands[0]; masked->op == Op::BitAnd && masked->operands[1].constant()) {
      return {text("tg::mask_and_{}({}, {}, {})", expr->op == Op::BitOr ? "set" : "flip", print(masked->operands[0]),
                   print(masked->operands[1]), print(expr->operands[1]))};
    }
  }
  if (expr->op == Op::Cast && expr->type == DType::Float32 && is_narrow_magnitude(expr->operands[0])) {
    return code(call(Function::Abs, {cast(DType::Float32, expr->operands[0]->operands[0])}));
  }
  if (expr->op == Op::Cast && expr->type == DType::Float32 && is_lone_bfloat16(expr->operands[0])) {
    const Expr bits = cast(DType::UInt32, reinterpret(DType::UInt16, expr->operands[0]));
    return code(reinterpret(DType::Float32, binary(Op::ShiftLeft, bits, 16)));
  }
  if (expr->type != DType::Float16 && expr->type != DType::BFloat16) return Printer::spell(expr);
  if (expr->op == Op::Call && expr->function == Function::Abs) {
    const Expr bits = reinterpret(DType::UInt16, expr->operands[0]);
    return code(reinterpret(expr->type, binary(Op::BitAnd, bits, INT16_MAX)));
  }
  const char* function = expr->op == Op::Add        ? "add"
                         : expr->op == Op::Min      ? "lesser"
                         : expr->op == Op::Max      ? "greater"
                         : expr->op == Op::Subtract ? "subtract"
                         : expr->op == Op::Multiply ? "multiply"
                                                    : nullptr;
  if (function == nullptr) return Printer::spell(expr);
  const std::string first = print(expr->operands[0]);
  return {text("tg::{}({}, {})", function, first, print(expr->operands[1]))};
}

}  // namespace tegula
