#include "builder/views.h"

#include <map>
#include <random>

namespace tegula::builder {
namespace {

Expr bits_from(size_t first_axis, const Buffer& buffer) {
  Expr bits = integer(bits_of(buffer->type), DType::Int64);
  for (size_t axis = first_axis; axis < buffer->shape.size(); ++axis) {
    bits = bits * cast(DType::Int64, buffer->shape[axis]);
  }
  return bits;
}

/// What `expr` divides its first operand by, for a quotient or a remainder; else null.
Expr divisor_in(const Expr& expr) {
  if (expr->op >= Op::FloorDivide && expr->op <= Op::TruncModulo) return expr->operands[1];
  const int64_t distance = expr->op == Op::ShiftRight ? expr->operands[1].constant().value_or(-1) : -1;
  return distance >= 0 && distance < 31 ? integer(int64_t{1} << distance, expr->type) : Expr();
}

/// Tests for the zero polynomial, at a random point modulo a prime. Any other passes with a chance of its degree in
/// 2^61.
class ZeroTest {
 public:
  /// If `divides_exactly`, no division has a remainder. Otherwise each is one more unknown.
  explicit ZeroTest(bool divides_exactly) : divides_exactly_(divides_exactly) {}

  bool passes(const Expr& expr) { return value_of(expr).over == 0; }
  /// Whether all that it has seen was made of variables, constants, sums and products.
  bool saw_polynomial() const { return saw_polynomial_; }

 private:
  static constexpr __int128 kPrime = (int64_t{1} << 61) - 1;
  struct Fraction {
    __int128 over = 0, under = 1;
  };

  Fraction value_of(const Expr& expr) {
    if (const auto constant = expr.constant()) return {*constant % kPrime};
    const Op op = expr->op;
    if (op == Op::Cast && is_integer(expr->operands[0]->type) && bits_of(expr->type) >= 32) {
      return value_of(expr->operands[0]);
    }
    const Expr divisor = divides_exactly_ ? divisor_in(expr) : Expr();
    if (!divisor && op != Op::Add && op != Op::Subtract && op != Op::Multiply) {
      saw_polynomial_ = saw_polynomial_ && op == Op::Variable;
      return {unknowns_.try_emplace(expr, random_() % kPrime).first->second};
    }
    if (op == Op::FloorModulo || op == Op::TruncModulo) return {};
    const Fraction a = value_of(expr->operands[0]);
    Fraction b = value_of(divisor ? divisor : expr->operands[1]);
    if (divisor) std::swap(b.over, b.under);
    const int sign = op == Op::Subtract ? -1 : 1;
    const __int128 over = divisor || op == Op::Multiply ? a.over * b.over : a.over * b.under + sign * b.over * a.under;
    return {over % kPrime, a.under * b.under % kPrime};
  }

  bool divides_exactly_;
  bool saw_polynomial_ = true;
  std::map<Expr, __int128, ExprOrder> unknowns_;
  std::mt19937_64 random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): every trace must decide alike.
};

}  // namespace

Expr fits_base(const Buffer& view) {
  const Buffer& base = view->base;
  const Expr seen = bits_from(0, view);
  const Expr held = bits_from(0, base);
  ZeroTest as_written(false);
  if (as_written.passes(seen - held)) return boolean(true);
  if (as_written.saw_polynomial()) return boolean(false);
  if (!ZeroTest(true).passes(seen - held)) return equal(seen, held);

  Expr keeps_pitch = boolean(true);
  walk(bits_from(1, view), [&](const Expr& part) {
    if (const Expr divisor = divisor_in(part)) keeps_pitch = both(keeps_pitch, equal(part->operands[0] % divisor, 0));
  });
  const Expr has_one_row = equal(held, bits_from(base->shape.size() - 1, base));
  return either(equal(seen, held), both(seen <= held, either(keeps_pitch, has_one_row)));
}

}  // namespace tegula::builder
