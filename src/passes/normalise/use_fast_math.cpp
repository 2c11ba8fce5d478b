// Under fast math, replaces float32 functions by the hardware's approximations, and a division by a product with the
// reciprocal. The device's compiler then computes one reciprocal for all the elements that share a divisor.
#include <numbers>

#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

Expr approximate(Function function, const Expr& x) {
  const auto power = [&](double factor) { return call(Function::FastExp2, {x * real(factor)}); };
  const auto logarithm = [&](double factor) { return call(Function::FastLog2, {x}) * real(factor); };
  switch (function) {
    case Function::Exp2: return call(Function::FastExp2, {x});
    case Function::Exp: return power(std::numbers::log2e);
    case Function::Exp10: return power(std::numbers::ln10 * std::numbers::log2e);
    case Function::Log2: return call(Function::FastLog2, {x});
    case Function::Log: return logarithm(std::numbers::ln2);
    case Function::Log10: return logarithm(std::numbers::ln2 * std::numbers::log10e);
    case Function::Sqrt: return call(Function::FastSqrt, {x});
    case Function::Rsqrt: return call(Function::FastRsqrt, {x});
    case Function::Sin: return call(Function::FastSin, {x});
    case Function::Cos: return call(Function::FastCos, {x});
    default: return {};
  }
}

Expr speed_up(const Expr& node) {
  if (!is_float(node->type) || bits_of(node->type) > 32 || node->operands.empty()) return node;
  const Expr first = node->op == Op::Divide || node->op == Op::Call ? cast(DType::Float32, node->operands[0]) : Expr();
  if (node->op == Op::Divide) {
    const Expr divisor = cast(DType::Float32, node->operands[1]);
    const Expr reciprocal =
        divisor->op == Op::Real ? real(1 / divisor->real) : call(Function::FastReciprocal, {divisor});
    return cast(node->type, first * reciprocal);
  }
  const Expr quick = node->op == Op::Call ? approximate(node->function, first) : Expr();
  return quick ? cast(node->type, quick) : node;
}

}  // namespace

Launch use_fast_math(Launch launch, const Context& context) {
  if (context.program.options.fast_math) launch.body = rewrite_exprs(launch.body, speed_up);
  return launch;
}

}  // namespace tegula
