// The normal form behind Facts.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "analysis/facts.h"

namespace tegula {

struct Form;

struct Term {
  Expr atom;
  int64_t coefficient = 1;
  Interval range;                        ///< Of the atom.
  int64_t divisor = 1;                   ///< Of the atom.
  std::shared_ptr<const Form> dividend;  ///< Set if the atom is a floor quotient or remainder by a constant.
};

/// A constant plus terms, sorted by atom, none with coefficient zero.
struct Form {
  int64_t constant = 0;
  std::vector<Term> terms;
};

/// Thrown when a coefficient leaves the 64-bit range, and caught where the operation can be made an atom instead.
struct FormOverflow {};

/// a + scale * b.
Form sum(const Form& a, const Form& b, int64_t scale = 1);
inline Form scaled(const Form& form, int64_t scale) { return sum({}, form, scale); }
Expr to_expr(const Form& form, DType type);
int64_t divisor_of(const Form& form);

// Saturating arithmetic on intervals.
Interval operator+(const Interval& a, const Interval& b);
Interval operator*(const Interval& a, const Interval& b);
Interval intersection(const Interval& a, const Interval& b);
Interval range_of(DType type);

/// What is known of one atom. The entries make a search tree over the bits of their atoms' hashes, which versions
/// share.
struct Facts::Entry {
  /// A sum of several terms, of which this atom is the first, lies in `range`.
  struct Sum {
    Form terms;
    Interval range;
  };

  Expr atom;
  Interval range;
  int64_t divisor = 1;
  std::vector<std::shared_ptr<const Sum>> sums;
  std::array<std::shared_ptr<const Entry>, 2> below;
  bool is_data = false;  ///< A variable whose value comes from memory.
  /// At the root: Int32 arithmetic will get 64 bits where it needs them, so its type does not bound it.
  bool is_widened = false;
};

/// Null if nothing is known of `atom`.
const Facts::Entry* find_entry(const Facts::Entry* root, const Expr& atom);
/// The least common multiple, or `known` alone where that could overflow.
int64_t joint_divisor(int64_t known, int64_t other);

/// Whether expressions of this type have a normal form other than a single atom.
inline bool is_linear(DType type) { return type == DType::Int32 || type == DType::Int64; }

/// Brings expressions into normal form under one set of facts.
class Normaliser {
 public:
  Normaliser(const Facts& facts, const Facts::Entry* root) : facts_(facts), root_(root) {}

  Expr simplify(const Expr& expr) const;
  /// The form of an integer or Bool expression.
  Form form(const Expr& expr) const;
  Interval bounds(const Form& form) const;

 private:
  Form linear(const Expr& expr) const;
  Form division(const Expr& expr) const;
  Form extremum(const Expr& expr) const;
  Form opaque(const Expr& expr) const;
  Form atom(const Expr& expr, Interval range, int64_t divisor = 1, const Form* dividend = nullptr) const;
  Form quotient(const Form& dividend, int64_t by, DType type) const;
  Form remainder(const Form& dividend, int64_t by, DType type) const;
  bool would_overflow(const Form& dividend, const Form& rest, DType type) const;
  Form rejoined(Form form, DType type) const;
  struct Split;
  std::optional<Split> split(const Form& form, int64_t by) const;
  Expr comparison(const Expr& expr) const;
  Expr rebuilt(const Expr& expr) const;

  const Facts& facts_;
  const Facts::Entry* root_;
};

}  // namespace tegula
