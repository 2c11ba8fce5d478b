#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "analysis/form.h"

namespace tegula {
namespace {

bool is_bounded(const Interval& range) { return range.least != INT64_MIN && range.most != INT64_MAX; }

Interval hull(const Interval& a, const Interval& b) { return {std::min(a.least, b.least), std::max(a.most, b.most)}; }

Interval divided(const Interval& range, int64_t by) {
  return {range.least == INT64_MIN ? INT64_MIN : floor_divide(range.least, by),
          range.most == INT64_MAX ? INT64_MAX : floor_divide(range.most, by)};
}

/// The only term of a form that is exactly one quotient or remainder by a constant, as `op` says; else null.
const Term* sole(const Form& form, Op op) {
  if (form.constant != 0 || form.terms.size() != 1) return nullptr;
  const Term& term = form.terms.front();
  return term.coefficient == 1 && term.dividend && term.atom->op == op ? &term : nullptr;
}

int64_t modulus(const Term& term) { return term.atom->operands[1]->integer; }

/// form = by * whole + rest, where `whole` has the terms whose coefficients `by` divides and 0 <= rest.constant < by.
std::pair<Form, Form> separate(const Form& form, int64_t by) {
  Form whole{floor_divide(form.constant, by)};
  Form rest{floor_modulo(form.constant, by)};
  for (Term term : form.terms) {
    const bool divides = term.coefficient % by == 0;
    if (divides) term.coefficient /= by;
    (divides ? whole : rest).terms.push_back(std::move(term));
  }
  return {std::move(whole), std::move(rest)};
}

Interval sum_of_ranges(const Form& form) {
  Interval range{form.constant, form.constant};
  for (const Term& term : form.terms) range = range + term.range * Interval{term.coefficient, term.coefficient};
  return range;
}

bool leaves(const Interval& range, DType type) {
  const Interval room = range_of(type);
  return range.least < room.least || range.most > room.most;
}

/// Whether a sum can be made of Int32 values in any order, with no step that overflows.
bool needs_no_width(const Form& form) {
  Interval steps = hull({0, 0}, {form.constant, form.constant});
  for (const Term& term : form.terms) {
    if (term.atom->type != DType::Int32 || wrap(term.coefficient, DType::Int32) != term.coefficient) return false;
    steps = steps + hull({0, 0}, term.range * Interval{term.coefficient, term.coefficient});
  }
  return steps.least >= -INT32_MAX && steps.most <= INT32_MAX;
}

/// Taking multiples of the divisor out of a dividend moves it. Indices are taken to have room for a short move.
void check_move(const Form& dividend, const Form& rest, DType type) {
  constexpr int64_t kShortMove = 1 << 16;
  const bool far = dividend.constant < rest.constant - kShortMove;
  const Interval range = sum_of_ranges(rest);
  if (far && (!is_bounded(range) || leaves(range, type))) throw FormOverflow();
}

/// Whether operations without a normal form nest more than `levels` deep. Finding the range of one looks at its
/// operands again, which takes time exponential in that depth.
bool is_tangled(const Expr& expr, int levels = 8) {
  const bool is_opaque =
      expr->op == Op::Select || expr->op == Op::Cast || (expr->op >= Op::BitAnd && expr->op <= Op::ShiftLeft);
  if (is_opaque && levels-- == 0) return true;
  return expr->size > levels &&
         std::ranges::any_of(expr->operands, [&](const Expr& operand) { return is_tangled(operand, levels); });
}

/// The end of an integer type that a cast of an infinite constant stands for, on which targets would differ; else null.
Expr limit_for_infinity(const Expr& expr) {
  if (expr->op != Op::Cast || !is_integer(expr->type) || expr->operands[0]->op != Op::Real) return {};
  const double value = expr->operands[0]->real;
  if (!std::isinf(value)) return {};
  if (!is_signed(expr->type)) return integer(value < 0 ? 0 : -1, expr->type);
  return integer(value < 0 ? range_of(expr->type).least : range_of(expr->type).most, expr->type);
}

/// A UInt64 above INT64_MAX has no place in a form.
bool is_countable(const Expr& expr) { return expr->op == Op::Integer && (expr->integer >= 0 || is_signed(expr->type)); }

}  // namespace

/// form = factor * high + low, with 0 <= low < factor.
struct Normaliser::Split {
  int64_t factor;
  Form high, low;
};

Interval Normaliser::bounds(const Form& form) const {
  Interval range = sum_of_ranges(form);
  if (form.terms.size() < 2) return range;
  // A fact about a sum bounds every form that holds a multiple of it.
  for (const Term& term : form.terms) {
    const Facts::Entry* known = find_entry(root_, term.atom);
    if (!known) continue;
    for (const auto& fact : known->sums) {
      const int64_t lead = fact->terms.terms.front().coefficient;
      if (term.coefficient % lead != 0) continue;
      const int64_t scale = term.coefficient / lead;
      range = intersection(range, fact->range * Interval{scale, scale} + sum_of_ranges(sum(form, fact->terms, -scale)));
    }
  }
  return range;
}

Form Normaliser::atom(const Expr& expr, Interval range, int64_t divisor, const Form* dividend) const {
  if (is_countable(expr)) return {expr->integer};
  const bool is_widened =
      root_ && root_->is_widened && expr->type == DType::Int32 && expr->op != Op::Load && expr->op != Op::Cast;
  // Cutting the range of a product of data would hide that it may wrap.
  const bool may_wrap = expr->op == Op::Multiply && is_linear(expr->type) && facts_.is_data(expr);
  if (!is_widened && !may_wrap) range = intersection(range, range_of(expr->type));
  if (const Facts::Entry* known = expr->reads_memory ? nullptr : find_entry(root_, expr)) {
    range = intersection(range, known->range);
    divisor = joint_divisor(divisor, known->divisor);
  }
  if (range.least == range.most && is_bounded(range)) return {range.least};
  return {0, {{expr, 1, range, std::max<int64_t>(divisor, 1), dividend ? std::make_shared<Form>(*dividend) : nullptr}}};
}

std::optional<Normaliser::Split> Normaliser::split(const Form& form, int64_t by) const {
  std::vector<int64_t> factors{by};
  for (const Term& term : form.terms) factors.push_back(std::gcd(by, term.coefficient));
  std::ranges::sort(factors, std::greater());
  factors.erase(std::unique(factors.begin(), factors.end()), factors.end());
  for (const int64_t factor : factors) {
    if (factor == 1) break;
    auto [high, low] = separate(form, factor);
    const Interval carried = divided(bounds(low), factor);
    if (carried.least != carried.most || !is_bounded(carried)) continue;
    return Split{factor, sum(high, {carried.least}), sum(low, {carried.least}, -factor)};
  }
  return std::nullopt;
}

/// Whether data that fits its type as `dividend` may leave it as `rest`. Unlike an index, it may have no room to move.
bool Normaliser::would_overflow(const Form& dividend, const Form& rest, DType type) const {
  const auto is_data = [&](const Term& term) { return facts_.is_data(term.atom); };
  return leaves(bounds(rest), type) && !leaves(bounds(dividend), type) && std::ranges::any_of(rest.terms, is_data);
}

Form Normaliser::quotient(const Form& dividend, int64_t by, DType type) const {
  if (by == 1) return dividend;
  if (const auto parts = split(dividend, by)) return quotient(parts->high, by / parts->factor, type);
  const auto [whole, rest] = separate(dividend, by);
  if (would_overflow(dividend, rest, type)) {
    return atom(to_expr(dividend, type) / integer(by, type), divided(bounds(dividend), by));
  }
  check_move(dividend, rest, type);
  // Every digit of a number is written (x // a) % b.
  if (const Term* inner = sole(rest, Op::FloorDivide); inner && modulus(*inner) <= INT32_MAX / by) {
    return sum(whole, quotient(*inner->dividend, modulus(*inner) * by, inner->atom->type));
  }
  if (const Term* inner = sole(rest, Op::FloorModulo); inner && modulus(*inner) % by == 0) {
    const DType inner_type = inner->atom->type;
    return sum(whole, remainder(quotient(*inner->dividend, by, inner_type), modulus(*inner) / by, inner_type));
  }
  // A part that lies between two multiples, in the steps of the other terms, cannot carry.
  Form coarse{rest.constant};
  Form fine;
  int64_t step = by;
  for (const Term& term : rest.terms) {
    const int64_t common = std::gcd(step, divisor_of({0, {term}}));
    if (term.divisor > 1 && common > 1) step = common;
    (term.divisor > 1 && common > 1 ? coarse : fine).terms.push_back(term);
  }
  coarse.constant -= rest.constant % step;
  const Interval small = divided(bounds(sum(fine, {rest.constant % step})), step);
  const Form& kept = !coarse.terms.empty() && small.least == 0 && small.most == 0 ? coarse : rest;

  const int64_t common = divisor_of(kept);
  const Expr node = to_expr(kept, type) / integer(by, type);
  Interval range = bounds(kept);
  if (leaves(range, type) && facts_.is_data(node)) range = hull(range, range_of(type));
  return sum(whole, atom(node, divided(range, by), common % by == 0 ? common / by : 1, &kept));
}

Form Normaliser::remainder(const Form& dividend, int64_t by, DType type) const {
  if (by == 1) return {};
  Form rest = separate(dividend, by).second;
  if (would_overflow(dividend, rest, type)) return atom(to_expr(dividend, type) % integer(by, type), {0, by - 1});
  check_move(dividend, rest, type);
  std::erase_if(rest.terms, [&](const Term& term) { return divisor_of({0, {term}}) % by == 0; });
  if (const auto parts = split(rest, by)) {
    return sum(parts->low, remainder(parts->high, by / parts->factor, type), parts->factor);
  }
  if (const Term* inner = sole(rest, Op::FloorModulo); inner && modulus(*inner) % by == 0) {
    return remainder(*inner->dividend, by, inner->atom->type);
  }
  const int64_t common = std::gcd(divisor_of(rest), by);
  return atom(to_expr(rest, type) % integer(by, type), {0, by - common}, common, &rest);
}

/// Joins neighbouring digits of one number: a * (x // a) + x % a is x, and a * (x // a % b) + x % a is x % (a * b).
Form Normaliser::rejoined(Form form, DType type) const {
  for (const Term& low : form.terms) {
    if (!low.dividend || low.atom->op != Op::FloorModulo || low.atom->type != type) continue;
    const int64_t base = modulus(low);
    for (const Term& high : form.terms) {
      if (!high.dividend || high.coefficient % base != 0 || high.coefficient / base != low.coefficient) continue;
      const bool top = high.atom->op == Op::FloorDivide;
      if (!top && modulus(high) > INT32_MAX / base) continue;
      const Form above = quotient(*low.dividend, base, type);
      const Form digit = top ? above : remainder(above, modulus(high), type);
      const Term* expected = sole(digit, high.atom->op);
      if (!expected || !same(expected->atom, high.atom)) continue;
      const Form joined = top ? *low.dividend : remainder(*low.dividend, base * modulus(high), type);
      if (!top && joined.terms.size() > 1) continue;
      return rejoined(sum(sum(sum(form, {0, {low}}, -1), {0, {high}}, -1), joined, low.coefficient), type);
    }
  }
  return form;
}

Form Normaliser::division(const Expr& expr) const {
  const DType type = expr->type;
  const Form left = form(expr->operands[0]);
  const Form right = form(expr->operands[1]);
  const bool is_quotient = expr->op == Op::FloorDivide || expr->op == Op::TruncDivide;
  // A hash takes the remainder of data that has wrapped, which only a power of two does not notice.
  const Interval exact = bounds(left);
  const bool may_wrap = leaves(exact, type) && facts_.is_data(expr->operands[0]);
  const bool is_hash = may_wrap && !is_quotient;
  const Interval range = may_wrap ? hull(exact, range_of(type)) : exact;
  const Interval by = bounds(right);
  const bool floors = expr->op == Op::FloorDivide || expr->op == Op::FloorModulo || (range.least >= 0 && by.least >= 0);
  if (floors && right.terms.empty() && right.constant > 0 && (!is_hash || is_power_of_two(right.constant))) {
    return is_quotient ? quotient(left, right.constant, type) : remainder(left, right.constant, type);
  }
  const Op op = !floors ? expr->op : is_quotient ? Op::FloorDivide : Op::FloorModulo;
  const Expr node = binary(op, to_expr(left, type), to_expr(right, type));
  if (!floors || by.least < 0 || by.most <= 0) return atom(node, {});
  if (is_quotient) return atom(node, {std::min<int64_t>(range.least, 0), std::max<int64_t>(range.most, 0)});
  const int64_t common = std::gcd(divisor_of(left), divisor_of(right));  // Wrapping keeps its powers of two.
  return atom(node, {0, range.least >= 0 ? std::min(range.most, by.most - 1) : by.most - 1},
              is_hash && right.terms.empty() ? common & -common : 1);
}

Form Normaliser::extremum(const Expr& expr) const {
  const bool least = expr->op == Op::Min;
  Form left = form(expr->operands[0]);
  Form right = form(expr->operands[1]);
  const Interval gap = bounds(sum(left, right, -1));
  if (gap.most <= 0) return least ? left : right;
  if (gap.least >= 0) return least ? right : left;
  const Interval a = bounds(left);
  const Interval b = bounds(right);
  const Interval range = least ? Interval{std::min(a.least, b.least), std::min(a.most, b.most)}
                               : Interval{std::max(a.least, b.least), std::max(a.most, b.most)};
  const Expr node = binary(expr->op, to_expr(left, expr->type), to_expr(right, expr->type));
  return atom(node, range, std::gcd(divisor_of(left), divisor_of(right)));
}

/// An atom, with what its operands tell of its range.
Form Normaliser::opaque(const Expr& expr) const {
  const Expr node = rebuilt(expr);
  if (node->op != expr->op) return form(node);
  if (is_tangled(node)) return atom(node, {});
  const Exprs& operands = node->operands;
  if (node->op == Op::Table) {
    const auto [least, most] = std::ranges::minmax(*node->table);
    return atom(node, {least, most});
  }
  if (node->op == Op::Cast && !is_float(operands[0]->type) && node->type != DType::Bool) {
    const Form inner = form(operands[0]);
    const Interval range = bounds(inner);
    const Interval room = node->type == DType::UInt64 ? Interval{0, INT64_MAX} : range_of(node->type);
    const bool fits = range.least >= room.least && range.most <= room.most && operands[0]->type != DType::UInt64;
    return fits ? atom(node, range, divisor_of(inner)) : atom(node, {});
  }
  if (node->op == Op::ShiftLeft && operands[0].constant() > 0) {
    const Interval bits = bounds(form(operands[1]));
    const int64_t value = operands[0]->integer;
    if (bits.least >= 0 && bits.most < bits_of(node->type) - 1 && value <= range_of(node->type).most >> bits.most)
      return atom(node, {value << bits.least, value << bits.most});
  }
  const bool bitwise = node->op == Op::BitAnd || node->op == Op::BitOr || node->op == Op::BitXor;
  if (node->op != Op::Select && !bitwise) return atom(node, {});

  const Form left = form(operands.end()[-2]);
  const Form right = form(operands.back());
  const Interval a = bounds(left);
  const Interval b = bounds(right);
  const int64_t common = std::gcd(divisor_of(left), divisor_of(right));
  if (!bitwise) return atom(node, hull(a, b), common);
  Interval range;
  if (node->op == Op::BitAnd && (a.least >= 0 || b.least >= 0)) {
    range = {0, std::min(a.least >= 0 ? a.most : INT64_MAX, b.least >= 0 ? b.most : INT64_MAX)};
  } else if (a.least >= 0 && b.least >= 0) {
    range = {0, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(a.most, b.most)) + 1) - 1)};
  }
  return atom(node, range, common & -common);
}

Form Normaliser::linear(const Expr& expr) const {
  const DType type = expr->type;
  const Exprs& operands = expr->operands;
  switch (expr->op) {
    case Op::Add: return rejoined(sum(form(operands[0]), form(operands[1])), type);
    case Op::Subtract: return sum(form(operands[0]), form(operands[1]), -1);
    case Op::Negate: return scaled(form(operands[0]), -1);
    case Op::Multiply: {
      const Form left = form(operands[0]);
      const Form right = form(operands[1]);
      if (left.terms.empty()) return scaled(right, left.constant);
      if (right.terms.empty()) return scaled(left, right.constant);
      const int64_t divisor = scaled({divisor_of(left)}, divisor_of(right)).constant;
      return atom(to_expr(left, type) * to_expr(right, type), bounds(left) * bounds(right), divisor);
    }
    case Op::FloorDivide:
    case Op::FloorModulo:
    case Op::TruncDivide:
    case Op::TruncModulo: return division(expr);
    case Op::Min:
    case Op::Max: return extremum(expr);
    case Op::ShiftLeft:
    case Op::ShiftRight: {
      const int64_t bits = operands[1].constant().value_or(-1);
      if (bits < 0 || bits > bits_of(type) - 2 || (expr->op == Op::ShiftLeft && is_tangled(expr))) return opaque(expr);
      const Form value = form(operands[0]);
      if (expr->op == Op::ShiftRight) return quotient(value, int64_t{1} << bits, type);
      // Shifting bits out is a way to drop them, so it counts as a product only where none are lost.
      Form product = scaled(value, int64_t{1} << bits);
      const Interval range = bounds(product);
      return is_bounded(range) && !leaves(range, type) ? product : opaque(expr);
    }
    case Op::BitAnd: {
      const int64_t mask = operands[1].constant().value_or(-1);
      if (mask < 0 || mask >= INT32_MAX || !is_power_of_two(mask + 1)) return opaque(expr);
      return remainder(form(operands[0]), mask + 1, type);
    }
    case Op::Select: {
      const Expr& test = operands[0];
      if ((test->op != Op::Less && test->op != Op::LessEqual) || is_tangled(expr)) return opaque(expr);
      const Exprs& sides = test->operands;
      const bool takes_less = same(sides[0], operands[1]) && same(sides[1], operands[2]);
      const bool takes_more = same(sides[1], operands[1]) && same(sides[0], operands[2]);
      // A side that is computed may wrap, which the form of an extremum would not notice.
      const bool are_plain = sides[0]->operands.empty() && sides[1]->operands.empty();
      if (!are_plain || (!takes_less && !takes_more)) return opaque(expr);
      return form(binary(takes_less ? Op::Min : Op::Max, sides[0], sides[1]));
    }
    case Op::Cast: {
      if (type == DType::Int64 && operands[0]->type == DType::Int32) return form(operands[0]);
      if (type != DType::Int32 || operands[0]->type != DType::Int64 || is_tangled(expr)) return opaque(expr);
      Form wide = form(operands[0]);
      return needs_no_width(wide) ? wide : opaque(expr);
    }
    default: return opaque(expr);
  }
}

Form Normaliser::form(const Expr& expr) const {
  if (expr->op == Op::Integer || expr->op == Op::Variable) return atom(expr, {});
  try {
    return is_linear(expr->type) ? linear(expr) : opaque(expr);
  } catch (const FormOverflow&) {
    return atom(expr, {});
  }
}

Expr Normaliser::comparison(const Expr& expr) const {
  const DType type = expr->operands[0]->type;
  const Form left = form(expr->operands[0]);
  const Form right = form(expr->operands[1]);
  const Form difference = sum(left, right, -1);
  const Interval gap = bounds(difference);
  if (expr->op == Op::Less || expr->op == Op::LessEqual) {
    const int64_t limit = expr->op == Op::Less ? -1 : 0;
    if (gap.most <= limit || gap.least > limit) return boolean(gap.most <= limit);
    // What is known of a dividend, such as a block's number in a grid of `4 * n`, bounds its quotient.
    for (const Term& term : difference.terms) {
      constexpr int64_t kLargestDivisor = 1 << 16;
      if (term.coefficient != 1 || !term.dividend || term.atom->op != Op::FloorDivide || difference.terms.size() != 2 ||
          modulus(term) > kLargestDivisor || facts_.is_data(expr)) {
        continue;
      }
      const Form whole = sum(*term.dividend, sum(difference, {0, {term}}, -1), modulus(term));
      if (bounds(whole).most < (limit + 1) * modulus(term)) return boolean(true);
    }
  } else {
    const int64_t step = divisor_of({0, difference.terms});
    const bool never = gap.least > 0 || gap.most < 0 || (step != 0 && difference.constant % step != 0);
    if (never || (gap.least == 0 && gap.most == 0)) return boolean(never == (expr->op == Op::NotEqual));
  }
  // The sides stay apart: their difference could overflow where they do not.
  return binary(expr->op, to_expr(left, type), to_expr(right, type));
}

/// The same operation on simplified operands, each lazy one under the condition that guards it.
Expr Normaliser::rebuilt(const Expr& expr) const {
  if (expr->operands.empty()) return expr;
  if (const Expr limit = limit_for_infinity(expr)) return limit;
  Exprs operands;
  for (const Expr& operand : expr->operands) {
    const Expr guard = operands.empty() ? Expr() : guard_of_operand(expr->op, operands[0], operands.size());
    operands.push_back(guard && !is_tangled(operands[0]) ? facts_.assuming(guard).simplify(operand)
                                                         : simplify(operand));
  }
  if (expr->op == Op::Select && same(operands[1], operands[2]) && is_float(expr->type)) return operands[1];
  return with_operands(expr, std::move(operands));
}

Expr Normaliser::simplify(const Expr& expr) const {
  if (expr->op == Op::Integer || expr->op == Op::Real) return expr;
  try {
    if (is_linear(expr->type)) return to_expr(form(expr), expr->type);
    if (expr->op >= Op::Equal && expr->op <= Op::LessEqual && is_linear(expr->operands[0]->type)) {
      return comparison(expr);
    }
    return rebuilt(expr);
  } catch (const FormOverflow&) {
    return expr;
  }
}

}  // namespace tegula
