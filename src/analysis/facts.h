#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "ir/program.h"

namespace tegula {

/// Proving that an expression cannot overflow is not tried beyond this many nodes.
constexpr int64_t kLargestChecked = 200;

/// Inclusive bounds. The limits of int64_t stand for "unbounded".
struct Interval {
  int64_t least = INT64_MIN;
  int64_t most = INT64_MAX;
};

/// What is known about integers at a point of a program. Immutable and cheap to copy.
///
/// An Int32 or Int64 expression has one normal form: a constant plus constant multiples of atoms. An atom is a floor
/// quotient or remainder by a constant, or anything else, opaque. Each form has an interval and a divisor. What does
/// not follow from those is not proved. Arithmetic in these two types is taken not to overflow; other types wrap.
class Facts {
 public:
  /// What holds on entry to a launch: its block and thread ranges, and the program's symbols and assumptions.
  static Facts on_entry(const Program& program, const Launch& launch);

  /// With 0 <= variable < extent.
  Facts within(const Expr& variable, const Expr& extent) const;
  /// With `condition` true. Parts of it that read memory teach nothing, since memory changes; nor does data that may
  /// have wrapped.
  Facts assuming(const Expr& condition) const { return learning(condition, false); }
  /// With `variable` bound to a snapshot of `value`.
  Facts binding(const Expr& variable, const Expr& value) const;
  /// What holds after `stmt` in its Block: this, with what an Assume or a new variable adds.
  Facts after(const Stmt& stmt) const;

  /// An equal expression of the same type, with its integer and Bool parts in normal form.
  Expr simplify(const Expr& expr) const;
  bool prove(const Expr& condition) const { return simplify(condition).is(1); }
  Interval bounds(const Expr& expr) const;
  /// A number that divides every value of `expr`; 0 if that is always 0.
  int64_t divisor(const Expr& expr) const;
  bool divisible(const Expr& expr, int64_t by) const { return divisor(expr) % by == 0; }

  /// Whether the exact value of an Int32 or Int64 `expr` is proved to fit its type, if its operands' do.
  bool fits(const Expr& expr) const;
  /// Whether no step of `expr` can leave 32 bits, so that what is proved of it holds even for data.
  bool cannot_wrap(const Expr& expr) const;
  /// Whether `expr` depends on memory, also through variables. Unlike an index, it may then wrap.
  bool is_data(const Expr& expr) const;
  /// Whether `expr` is data or a hash whose value may differ from that of exact arithmetic.
  bool may_have_wrapped(const Expr& expr) const;
  /// `index` with an unknown number for each step that may have wrapped, below the sums and products at its top.
  Expr hide_hashes(const Expr& index) const;

  struct Entry;

 private:
  /// The sums in an Assume or a loop's extent are those of indices, and do not overflow even if they hold data.
  Facts learning(const Expr& condition, bool is_of_indices) const;

  std::shared_ptr<const Entry> newest_;
};

/// Whether this is a product with a large odd constant, as hashes have and strides seldom do.
bool scrambles(const Expr& node);
/// Whether such a product stands anywhere in `expr`.
bool holds_hash(const Expr& expr);

/// Rebuilds one statement from `change(child, facts that hold in it)` of each statement directly inside it.
Stmt map_children(const Stmt& stmt, const Facts& facts, const std::function<Stmt(const Stmt&, const Facts&)>& change);
/// Rebuilds `stmt` from the leaves up, telling `change` what holds just before each statement.
Stmt rewrite(const Stmt& stmt, const Facts& facts, const std::function<Stmt(const Stmt&, const Facts&)>& change);

}  // namespace tegula
