#include "passes/shared/row_loops.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/facts.h"

namespace tegula {

bool runs_along_rows(const Stmt& stmt) {
  constexpr int64_t kLongest = 4096;
  const auto* loop = stmt.as<For>();
  const int64_t extent = loop ? loop->extent.constant().value_or(0) : 0;
  if (extent < 2 || extent > kLongest || extent % 2 != 0 || loop->kind != For::Kind::Serial ||
      loop->variable->type != DType::Int32) {
    return false;
  }
  const auto does_more = [](const Stmt& inner) { return !inner.is<Block, Let, Allocate, Store, If>(); };
  const auto steps = [&](const Access& access) {
    if (access.starts.empty() || (access.buffer->scope != Scope::Global && access.buffer->scope != Scope::Shared))
      return false;
    const Expr& index = access.starts.back();
    return uses(index, loop->variable) &&
           Facts().simplify(substitute(index, {{loop->variable, loop->variable + 1}}) - index).is(1);
  };
  return !any_of(loop->body, does_more) &&
         any_of(loop->body, [&](const Stmt& inner) { return std::ranges::any_of(own_accesses(inner), steps); });
}

}  // namespace tegula
