#include "analysis/form.h"

#include <algorithm>
#include <numeric>

namespace tegula {
namespace {

int64_t checked_sum(int64_t a, int64_t b, int64_t scale) {
  int64_t result = 0;
  if (__builtin_mul_overflow(b, scale, &result) || __builtin_add_overflow(a, result, &result) || result == INT64_MIN) {
    throw FormOverflow();
  }
  return result;
}

bool is_unbounded(int64_t bound) { return bound == INT64_MIN || bound == INT64_MAX; }

int64_t saturating_product(int64_t a, int64_t b) {
  int64_t result = 0;
  if (a == 0 || b == 0) return 0;
  if (is_unbounded(a) || is_unbounded(b) || __builtin_mul_overflow(a, b, &result)) {
    return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
  }
  return result;
}

int64_t saturating_sum(int64_t a, int64_t b, int64_t unbounded) {
  int64_t result = 0;
  return is_unbounded(a) || is_unbounded(b) || __builtin_add_overflow(a, b, &result) ? unbounded : result;
}

}  // namespace

Form sum(const Form& a, const Form& b, int64_t scale) {
  Form result{checked_sum(a.constant, b.constant, scale)};
  result.terms.reserve(a.terms.size() + b.terms.size());
  auto left = a.terms.begin();
  auto right = b.terms.begin();
  while (left != a.terms.end() || right != b.terms.end()) {
    const int order = left == a.terms.end() ? 1 : right == b.terms.end() ? -1 : compare(left->atom, right->atom);
    Term term = order <= 0 ? *left : *right;
    term.coefficient = checked_sum(order <= 0 ? left++->coefficient : 0, order >= 0 ? right++->coefficient : 0, scale);
    if (term.coefficient != 0) result.terms.push_back(std::move(term));
  }
  return result;
}

Expr to_expr(const Form& form, DType type) {
  const auto constant = [&](int64_t value) {
    if (wrap(value, type) != value) throw FormOverflow();
    return integer(value, type);
  };
  // Additions come before subtractions, and large steps before small ones, as a person would write an index.
  std::vector<const Term*> terms;
  for (const Term& term : form.terms) terms.push_back(&term);
  std::ranges::stable_sort(terms, [](const Term* a, const Term* b) { return a->coefficient > b->coefficient; });
  if (terms.empty()) return constant(form.constant);

  const bool constant_first = terms.front()->coefficient < 0;
  Expr result = constant(constant_first ? form.constant : 0);
  for (const Term* term : terms) {
    const Expr multiple = cast(type, term->atom) * constant(std::abs(term->coefficient));
    result = term->coefficient > 0 ? result + multiple : result - multiple;
  }
  if (constant_first) return result;
  return form.constant < 0 ? result - constant(-form.constant) : result + constant(form.constant);
}

int64_t divisor_of(const Form& form) {
  int64_t divisor = form.constant == INT64_MIN ? 1 : form.constant;
  for (const Term& term : form.terms) {
    const int64_t product = saturating_product(term.coefficient, term.divisor);
    divisor = std::gcd(divisor, is_unbounded(product) ? term.coefficient : product);
  }
  return std::abs(divisor);
}

int64_t joint_divisor(int64_t known, int64_t other) {
  return known < INT32_MAX && other < INT32_MAX ? std::lcm(known, other) : known;
}

Interval operator+(const Interval& a, const Interval& b) {
  return {saturating_sum(a.least, b.least, INT64_MIN), saturating_sum(a.most, b.most, INT64_MAX)};
}

Interval operator*(const Interval& a, const Interval& b) {
  const auto [least, most] = std::minmax({saturating_product(a.least, b.least), saturating_product(a.least, b.most),
                                          saturating_product(a.most, b.least), saturating_product(a.most, b.most)});
  return {least, most};
}

Interval intersection(const Interval& a, const Interval& b) {
  return {std::max(a.least, b.least), std::min(a.most, b.most)};
}

Interval range_of(DType type) {
  const int bits = bits_of(type);
  if (type == DType::Bool) return {0, 1};
  if (bits == 64 || is_float(type)) return {};
  if (is_unsigned(type)) return {0, (int64_t{1} << bits) - 1};
  return {-(int64_t{1} << (bits - 1)), (int64_t{1} << (bits - 1)) - 1};
}

}  // namespace tegula
