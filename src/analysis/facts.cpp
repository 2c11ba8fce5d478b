#include "analysis/facts.h"

#include <algorithm>
#include <numeric>

#include "analysis/form.h"
#include "analysis/spans.h"
#include "ir/visit.h"

namespace tegula {
namespace {

using Entry = Facts::Entry;
using Tree = std::shared_ptr<const Entry>;

/// Every question about an atom tries each of these, so past this many the oldest are forgotten.
constexpr size_t kMostSums = 64;

/// The way down the tree, from the highest bit.
uint64_t path_of(const Expr& atom) { return atom->hash * 0x9e3779b97f4a7c15; }

bool is_about(const Entry& entry, const Expr& atom) { return entry.atom->hash == atom->hash && same(entry.atom, atom); }

Tree with_fact(const Tree& tree, uint64_t path, const Form& form, Interval range, int64_t divisor, bool is_data) {
  const Expr& atom = form.terms.front().atom;
  Entry entry = tree ? *tree : Entry{atom};
  if (!is_about(entry, atom)) {
    Tree& side = entry.below[path >> 63];
    side = with_fact(side, path << 1, form, range, divisor, is_data);
  } else if (form.terms.size() == 1) {
    entry.range = intersection(entry.range, range);
    entry.divisor = joint_divisor(entry.divisor, divisor);
    entry.is_data = entry.is_data || is_data;
  } else {
    std::erase_if(entry.sums, [&](const auto& known) {
      const bool is_same = std::ranges::equal(known->terms.terms, form.terms, [](const Term& a, const Term& b) {
        return a.coefficient == b.coefficient && same(a.atom, b.atom);
      });
      if (is_same) range = intersection(range, known->range);
      return is_same;
    });
    if (entry.sums.size() == kMostSums) entry.sums.erase(entry.sums.begin());
    entry.sums.push_back(std::make_shared<const Entry::Sum>(Entry::Sum{form, range}));
  }
  return std::make_shared<const Entry>(std::move(entry));
}

/// Adds that `form` lies in `range` and is a multiple of `divisor`.
Tree learn(const Tree& older, Form form, Interval range, int64_t divisor = 1, bool is_data = false) {
  if (form.terms.empty()) return older;
  // Facts are kept about sums with no constant, no common factor and a positive first coefficient.
  int64_t factor = 0;
  for (const Term& term : form.terms) factor = std::gcd(factor, term.coefficient);
  const int64_t sign = form.terms.front().coefficient < 0 ? -1 : 1;
  range = (range + Interval{-form.constant, -form.constant}) * Interval{sign, sign};
  if (range.least != INT64_MIN) range.least = ceil_divide(range.least, factor);
  if (range.most != INT64_MAX) range.most = floor_divide(range.most, factor);
  divisor = form.constant % divisor == 0 ? divisor / std::gcd(divisor, factor) : 1;
  for (Term& term : form.terms) term.coefficient /= sign * factor;
  form.constant = 0;

  Tree tree = with_fact(older, path_of(form.terms.front().atom), form, range, divisor, is_data);
  // A bound on x // a is a bound on x. In k < x // a, the same gives a * k + a <= x.
  for (const Term& term : form.terms) {
    if (!term.dividend || term.atom->op != Op::FloorDivide || std::abs(term.coefficient) != 1) continue;
    const int64_t by = term.atom->operands[1]->integer;
    const Form others = sum(form, {0, {term}}, -1);
    const Interval lost = Interval{0, by - 1} * Interval{term.coefficient, term.coefficient};
    return learn(tree, sum(scaled(others, by), *term.dividend, term.coefficient), range * Interval{by, by} + lost);
  }
  // A quotient of a sum loses its lowest digits, as (32 w + lane) // 64 does, so the rest needs a bound of its own.
  const auto lowest =
      std::ranges::min_element(form.terms, {}, [](const Term& term) { return std::abs(term.coefficient); });
  const auto is_higher = [&](const Term& term) { return term.coefficient % (lowest->range.most + 1) == 0; };
  const bool is_digit = lowest->coefficient == 1 && lowest->range.least == 0 && lowest->range.most < INT16_MAX;
  if (form.terms.size() > 2 && is_digit && std::ranges::count_if(form.terms, is_higher) == std::ssize(form.terms) - 1)
    return learn(tree, sum(form, {0, {*lowest}}, -1), range + Interval{-lowest->range.most, 0});
  return tree;
}

/// `value` with an unknown number in place of each step that may leave its type.
Expr hide_wrapping(const Expr& value, const Facts& facts) {
  return rewrite(value, [&](const Expr& node) -> Expr {
    return can_overflow(node->op) && is_linear(node->type) && !facts.fits(node) ? Var("wrapped", node->type) : node;
  });
}

Tree with_data(const Tree& tree, const Expr& variable) { return learn(tree, {0, {{variable}}}, {}, 1, true); }

}  // namespace

const Entry* find_entry(const Entry* root, const Expr& atom) {
  for (uint64_t path = path_of(atom); root && !is_about(*root, atom); path <<= 1) root = root->below[path >> 63].get();
  return root;
}

bool Facts::fits(const Expr& expr) const {
  // The ends do not count, since a range that was cut to the type has them.
  const Interval range = expr->size < kLargestChecked ? bounds(expr) : Interval{};
  const Interval room = range_of(expr->type);
  return range.least > room.least && range.most < room.most;
}

bool Facts::cannot_wrap(const Expr& expr) const {
  if (expr->op == Op::Load) return true;
  if (can_overflow(expr->op)) {
    const Interval range = bounds(expr);
    if (is_float(expr->type) || range.least < INT32_MIN || range.most > INT32_MAX) return false;
  }
  return std::ranges::all_of(expr->operands, [&](const Expr& operand) { return cannot_wrap(operand); });
}

bool Facts::is_data(const Expr& expr) const {
  if (expr->reads_memory) return true;
  bool found = false;
  walk(expr, [&](const Expr& node) {
    const Entry* known = node->op == Op::Variable ? find_entry(newest_.get(), node) : nullptr;
    found = found || (known && known->is_data);
  });
  return found;
}

bool scrambles(const Expr& node) {
  constexpr int64_t kLargestOrdinary = 1 << 16;
  return node->op == Op::Multiply && std::ranges::any_of(node->operands, [](const Expr& factor) {
           const int64_t value = factor.constant().value_or(0);
           return value % 2 != 0 && (value > kLargestOrdinary || value < -kLargestOrdinary);
         });
}

bool holds_hash(const Expr& expr) { return scrambles(expr) || std::ranges::any_of(expr->operands, holds_hash); }

bool Facts::may_have_wrapped(const Expr& expr) const {
  return is_data(expr) ? !cannot_wrap(expr) : holds_hash(expr) && !same(hide_wrapping(expr, *this), expr);
}

Expr Facts::hide_hashes(const Expr& index) const {
  if (!can_overflow(index->op) && index->op != Op::Cast)
    return may_have_wrapped(index) ? hide_wrapping(index, *this) : index;
  Exprs operands = index->operands;
  for (Expr& operand : operands) operand = hide_hashes(operand);
  return with_operands(index, std::move(operands));
}

Facts Facts::on_entry(const Program& program, const Launch& launch) {
  Facts facts;
  facts.newest_ = std::make_shared<const Entry>(Entry{.atom = launch.thread, .is_widened = may_be_huge(program)});
  for (const Var& symbol : program.symbols) facts = facts.assuming(symbol >= 0);
  for (const Assumption& assumption : program.assumptions) {
    const Form form = Normaliser(facts, facts.newest_.get()).form(assumption.value);
    facts.newest_ = learn(facts.newest_, form, {assumption.least, assumption.most}, assumption.multiple_of);
  }
  for (size_t axis = 0; axis < launch.blocks.size(); ++axis)
    facts = facts.within(launch.blocks[axis], launch.grid[axis]);
  return facts.within(launch.thread, launch.threads).assuming(launch.launched > 0);
}

Facts Facts::within(const Expr& variable, const Expr& extent) const {
  Facts facts = *this;
  const int64_t most = bounds(extent).most;
  const Form itself{0, {{variable, 1, range_of(variable->type)}}};
  facts.newest_ = learn(newest_, itself, {0, most == INT64_MAX ? most : std::max<int64_t>(most, 1) - 1});
  return extent.constant() ? facts : facts.learning(variable < extent, true);
}

Facts Facts::learning(const Expr& condition, bool is_of_indices) const {
  const bool negated = condition->op == Op::Not;
  const Expr& test = negated ? condition->operands[0] : condition;
  const Exprs& sides = test->operands;
  if (test->op == (negated ? Op::Or : Op::And)) {
    return learning(negated ? negation(sides[0]) : sides[0], is_of_indices)
        .learning(negated ? negation(sides[1]) : sides[1], is_of_indices);
  }
  if (test->op < Op::Equal || test->op > Op::LessEqual || test->reads_memory || !is_linear(sides[0]->type))
    return *this;
  const bool may_wrap = may_have_wrapped(sides[0]) || may_have_wrapped(sides[1]);
  if (may_wrap && !is_of_indices) return *this;

  Facts facts = *this;
  const Normaliser normaliser(*this, newest_.get());
  // What is below the lesser of two values is below both.
  const bool may_be_below_two = !negated && (test->op == Op::Less || test->op == Op::LessEqual) &&
                                (sides[1]->op == Op::Min || sides[1]->op == Op::Select);
  if (const Expr limit = may_be_below_two ? simplify(sides[1]) : Expr(); limit && limit->op == Op::Min) {
    for (const Expr& part : limit->operands) facts = facts.learning(binary(test->op, sides[0], part), is_of_indices);
  }
  try {
    const Form gap = sum(normaliser.form(sides[0]), normaliser.form(sides[1]), -1);
    // A bound on a whole sum only serves that sum. One on a single term would be applied to the data itself.
    if (may_wrap && gap.terms.size() == 1) return *this;
    if (test->op == Op::Less || test->op == Op::LessEqual) {
      const int64_t limit = test->op == Op::Less ? -1 : 0;
      facts.newest_ = learn(facts.newest_, gap, negated ? Interval{limit + 1, INT64_MAX} : Interval{INT64_MIN, limit});
    } else if (negated == (test->op == Op::NotEqual)) {
      facts.newest_ = learn(newest_, gap, {0, 0});
      if (sides[0]->op == Op::FloorModulo && sides[0]->operands[1].constant() > 0 && sides[1].is(0)) {
        facts.newest_ =
            learn(facts.newest_, normaliser.form(sides[0]->operands[0]), {}, sides[0]->operands[1]->integer);
      }
    }
  } catch (const FormOverflow&) {
    return *this;
  }
  return facts;
}

Facts Facts::binding(const Expr& variable, const Expr& value) const {
  const bool is_data = this->is_data(value);
  Facts facts = *this;
  if (!is_linear(value->type)) {
    if (is_data) facts.newest_ = with_data(newest_, variable);
    return facts;
  }
  const Expr exact = is_data || holds_hash(value) ? hide_wrapping(value, *this) : value;
  // Only powers of two still divide what has wrapped.
  const int64_t step = std::max<int64_t>(divisor(value), 1);
  facts.newest_ = learn(newest_, {0, {{variable}}}, bounds(exact), same(exact, value) ? step : step & -step, is_data);
  return facts;
}

Facts Facts::after(const Stmt& stmt) const {
  if (const auto* let = stmt.as<Let>()) return binding(let->variable, let->value);
  if (const auto* assume = stmt.as<Assume>()) return learning(assume->condition, true);
  Facts facts = *this;
  if (stmt.is<Atomic, Shuffle>()) {
    visit_fields(stmt, {.definition = [&](const Var& result) { facts.newest_ = with_data(facts.newest_, result); }});
  }
  return facts;
}

Expr Facts::simplify(const Expr& expr) const { return Normaliser(*this, newest_.get()).simplify(expr); }

Interval Facts::bounds(const Expr& expr) const {
  const Normaliser normaliser(*this, newest_.get());
  try {
    return normaliser.bounds(normaliser.form(expr));
  } catch (const FormOverflow&) {
    return {};
  }
}

int64_t Facts::divisor(const Expr& expr) const {
  const Form form = Normaliser(*this, newest_.get()).form(expr);
  int64_t known = divisor_of(form);
  // A remainder differs from its dividend by a multiple of the modulus, as in `x - x % 8`.
  for (const Term& term : form.terms) {
    if (!term.dividend || term.atom->op != Op::FloorModulo || std::abs(term.coefficient) != 1) continue;
    try {
      const Form whole = sum(sum(form, {0, {term}}, -1), *term.dividend, term.coefficient);
      known = joint_divisor(known, std::gcd(divisor_of(whole), term.atom->operands[1]->integer));
    } catch (const FormOverflow&) {
      return known;
    }
  }
  return known;
}

Stmt map_children(const Stmt& stmt, const Facts& facts, const std::function<Stmt(const Stmt&, const Facts&)>& change) {
  Facts inside = facts;
  if (const auto* branch = stmt.as<If>()) {
    const Stmt then = branch->then ? change(branch->then, facts.assuming(branch->condition)) : Stmt();
    const Stmt other =
        branch->otherwise ? change(branch->otherwise, facts.assuming(negation(branch->condition))) : Stmt();
    return {If{branch->condition, then, other}, stmt.where()};
  }
  if (const auto* loop = stmt.as<For>()) inside = facts.within(loop->variable, loop->extent);
  if (const auto* loop = stmt.as<Parallel>()) {
    for (size_t axis = 0; axis < loop->axes.size(); ++axis)
      inside = inside.within(loop->axes[axis], loop->extents[axis]);
  }
  return map_fields(stmt, {.stmt = [&](const Stmt& child) {
                      Stmt result = change(child, inside);
                      inside = inside.after(child);
                      return result;
                    }});
}

Stmt rewrite(const Stmt& stmt, const Facts& facts, const std::function<Stmt(const Stmt&, const Facts&)>& change) {
  const Stmt rebuilt =
      map_children(stmt, facts, [&](const Stmt& child, const Facts& known) { return rewrite(child, known, change); });
  return rebuilt && (!stmt.is<Block>() || rebuilt.is<Block>()) ? change(rebuilt, facts) : rebuilt;
}

}  // namespace tegula
