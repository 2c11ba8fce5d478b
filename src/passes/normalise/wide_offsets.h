// Gives 64 bits to chosen Int32 arithmetic, and to the names, variables, arrays and shuffles that it goes through.
#pragma once

#include <map>
#include <set>

#include "analysis/dependence.h"
#include "ir/visit.h"

namespace tegula {

/// Whether a step has a constant that offsets seldom have: no power of two or multiple of 16, and in a sum a large one.
bool mixes(const Expr& step);

/// Where each Int32 name and buffer gets its values, and which of those and of the steps between them must be exact.
class Offsets {
 public:
  explicit Offsets(const Stmt& body);

  std::set<Expr, ExprOrder> steps;
  std::map<const ExprNode*, Var> variables;
  BufferMap buffers;

  bool is_data(const Expr& expr) const { return on_data_.of(expr); }
  /// The values that a name or the buffer of a load is given; none if it cannot be widened.
  const Exprs& sources_of(const Expr& expr) const;
  /// The whole value of `expr` matters.
  void need_all(const Expr& expr);
  /// Only the low 32 bits of `expr` matter, but a quotient in it may depend on more.
  void need_low(const Expr& expr);
  /// `stmt` with all that is needed in 64 bits, tests on it included.
  Stmt widened(const Stmt& stmt) const;

 private:
  bool scales_data(const Expr& expr, std::set<const void*>& seen) const;
  /// False if it is wide already.
  bool add_name(const Expr& expr);

  Dependence on_data_;
  std::map<const void*, Exprs> sources_;
  std::set<const ExprNode*> followed_;
};

}  // namespace tegula
