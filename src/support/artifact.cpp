#include "support/artifact.h"

#include <algorithm>

#include "support/error.h"
#include "support/integers.h"

namespace tegula {
namespace {

/// Saturates rather than overflows, so that a size too large to count fails every check of its range.
int64_t apply(Formula::Op op, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (op) {
    case Formula::Op::Add: return !__builtin_add_overflow(a, b, &result) ? result : a < 0 ? INT64_MIN : INT64_MAX;
    case Formula::Op::Subtract: return !__builtin_sub_overflow(a, b, &result) ? result : a < 0 ? INT64_MIN : INT64_MAX;
    case Formula::Op::Multiply:
      return !__builtin_mul_overflow(a, b, &result) ? result : (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
    case Formula::Op::FloorDivide:
      return b == 0 ? 0 : b == -1 ? apply(Formula::Op::Subtract, 0, a) : floor_divide(a, b);
    case Formula::Op::FloorModulo: return b == 0 || b == -1 ? 0 : floor_modulo(a, b);
    case Formula::Op::Min: return std::min(a, b);
    case Formula::Op::Max: return std::max(a, b);
    default: internal_error("a formula has an unknown step");
  }
}

}  // namespace

int64_t Formula::evaluate_steps(std::span<const int64_t> symbols) const {
  // Every call of a kernel evaluates formulas, so the usual ones allocate nothing.
  std::array<int64_t, 16> small_stack{};
  std::vector<int64_t> large_stack(steps.size() > small_stack.size() ? steps.size() : 0);
  int64_t* stack = large_stack.empty() ? small_stack.data() : large_stack.data();
  size_t depth = 0;
  for (const Step& step : steps) {
    if (step.op == Op::Constant) {
      stack[depth++] = step.operand;
    } else if (step.op == Op::Symbol) {
      if (static_cast<size_t>(step.operand) >= symbols.size()) internal_error("a formula names an unknown symbol");
      stack[depth++] = symbols[step.operand];
    } else {
      if (depth < 2) internal_error("a formula lacks an operand");
      --depth;
      stack[depth - 1] = apply(step.op, stack[depth - 1], stack[depth]);
    }
  }
  if (depth != 1) internal_error("a formula does not give one value");
  return stack[0];
}

}  // namespace tegula
