// Stores that combine a value into what their element already holds, such as `s[i] = s[i] + x`.
#pragma once

#include <optional>
#include <vector>

#include "ir/stmt.h"

namespace tegula {

/// What a reduction in `type` starts from. The largest magnitude among values that are all NaN is 0.
inline Expr start_of(const Reduce& reduce, DType type) {
  const bool is_largest = reduce.combiner == Combiner::Max;
  return reduce.absolute && is_largest && is_float(type) ? real(0, type) : identity(reduce.combiner, type);
}

/// The x for which `value` is `old` combined with x; null if it has another form.
Expr contribution(const Expr& value, const Expr& old, Combiner combiner);

/// The store as an Update, if it combines its element with a value of that type which does not read the buffer.
std::optional<Update> as_update(const Store& store);

/// The updates that `body` makes to `buffer`, if it does nothing else with it.
std::vector<Update> only_updates(const Stmt& body, const Buffer& buffer);
/// How `body` combines values into `buffer`, if it does so in one way and does nothing else with it.
std::optional<Combiner> only_combines(const Stmt& body, const Buffer& buffer);
/// Whether `body` does nothing with `buffer` but combine values into it, in one way for each element.
bool only_gathers(const Stmt& body, const Buffer& buffer);

}  // namespace tegula
