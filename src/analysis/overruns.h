// Accesses that may leave a shared buffer, a fragment or a local array.
#pragma once

#include <unordered_map>

#include "analysis/facts.h"

namespace tegula {

/// One axis of an access that is not proved to be inside its buffer.
struct Overrun {
  Region region;
  size_t axis = 0;
  SourceLocation where;
  Expr load;       ///< The access, if it is a load.
  Expr evaluated;  ///< Whether its statement makes the access.
  Expr matters;    ///< If so, whether anything comes of the value that it reads.

  const Expr& start() const { return region.starts[axis]; }
  Expr is_inside() const;
};

/// A read that is only given a name does no harm until that name is used, so a later test can still mask it.
class OverrunFinder {
 public:
  struct Found {
    std::vector<Overrun> used;   ///< By this statement, those in an index before the access that has the index.
    std::vector<Overrun> named;  ///< Its own reads that a later statement may use.
  };

  /// Call it on each statement in order. It does not look at the statements inside one.
  Found in(const Stmt& stmt, const Facts& facts);

 private:
  void follow(const Expr& expr, const Overrun& context, const Facts& facts, std::vector<Overrun>& found) const;

  std::unordered_map<const ExprNode*, std::vector<Overrun>> waiting_;  ///< For each variable, the reads behind it.
};

/// `stmt` with these loads, in it or in a statement inside it, giving zero outside their buffers.
Stmt with_guarded_loads(const Stmt& stmt, const std::vector<Overrun>& reads);

}  // namespace tegula
