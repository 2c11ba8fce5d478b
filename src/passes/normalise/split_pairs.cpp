// Does an operation on two 16-bit floats one at a time, on a target that has no instruction for both.
#include <array>

#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

Expr on_each_half(const Expr& node) {
  if (node->op != Op::Call || node->function < Function::PairAdd || node->function > Function::PairMax) return node;
  const DType type = node->operands.back()->type;
  Expr pair = integer(0, DType::UInt32);
  for (const int shift : {0, 16}) {
    const auto half = [&](size_t operand) {
      const Expr bits = cast(DType::UInt16, binary(Op::ShiftRight, node->operands[operand], shift));
      return cast(DType::Float32, reinterpret(type, bits));
    };
    constexpr std::array kOps{Op::Add, Op::Subtract, Op::Multiply, Op::Multiply, Op::Min, Op::Max};
    Expr result =
        binary(kOps.at(static_cast<size_t>(node->function) - static_cast<size_t>(Function::PairAdd)), half(0), half(1));
    if (node->function == Function::PairFma) result = result + half(2);
    const Expr bits = cast(DType::UInt32, reinterpret(DType::UInt16, cast(type, result)));
    pair = binary(Op::BitOr, pair, binary(Op::ShiftLeft, bits, shift));
  }
  return pair;
}

}  // namespace

Launch split_pairs(Launch launch, const Context& context) {
  if (!context.target.computes_pairs) launch.body = rewrite_exprs(launch.body, on_each_half);
  return launch;
}

}  // namespace tegula
