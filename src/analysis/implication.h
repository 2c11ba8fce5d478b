#pragma once

#include "analysis/facts.h"

namespace tegula {

/// Whether `condition` holds wherever all `tests` do. Unlike Facts alone, it takes a test that is repeated word for
/// word to have the same outcome, whatever it reads.
bool implies(const Exprs& tests, const Expr& condition, const Facts& facts);

}  // namespace tegula
