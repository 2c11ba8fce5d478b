#pragma once

#include <set>

#include "analysis/dependence.h"

namespace tegula {

/// A branch that threads take separately, as steps that all of them reach, so that barriers can stand between those.
///
///   if c: a; (for k: b)      =>      (if c: a); for k: (if c: b)
struct OpenBranch {
  Stmt steps;
  std::set<const void*> guards;  ///< The identities of the new If statements.
};

/// `steps` is null if the branch jumps, waits, or binds a tensor or the result of an atomic or a shuffle.
OpenBranch open_branch(const Stmt& branch, const Dependence& on_thread);

}  // namespace tegula
