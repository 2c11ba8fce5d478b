// Stores that combine a value into what their element already holds, such as `s[i] = s[i] + x`.
#pragma once

#include <optional>

#include "ir/stmt.h"

namespace tegula {

/// The x for which `value` is `old` combined with x; null if it has another form.
Expr contribution(const Expr& value, const Expr& old, Combiner combiner);

/// The store as an Update, if it combines its element with a value of that type which does not read the buffer.
std::optional<Update> as_update(const Store& store);

}  // namespace tegula
