// Does in 64 bits the arithmetic on data that leads to an address, or to an index of a tensor that may be huge.
//
//   start = Table[b] * 65536; Cache[start + j]   =>   start = int64(Table[b]) * 65536; Cache[start + int64(j)]
//
// It follows names, variables, arrays and shuffles, which it widens too, as it does tests on any of them. Runs before
// any guard is made from an index, since a guard would not show that its data is one.
#include "analysis/spans.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"
#include "passes/normalise/wide_offsets.h"

namespace tegula {

Launch widen_gathers(Launch launch, const Context& context) {
  const auto places_tensor = [](const Stmt& stmt) { return stmt.is<Allocate>() && stmt.as<Allocate>()->address; };
  const bool has_huge = may_be_huge(context.program);
  if (!launch.body || (!has_huge && !any_of(launch.body, places_tensor))) return launch;
  Offsets offsets(launch.body);
  const auto widened = [&](const Buffer& buffer, Exprs indices) {
    if (buffer->scope != Scope::Global || !may_be_huge(root(buffer), context.program)) return indices;
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      if (!offsets.is_data(indices[axis])) continue;
      const Expr& length = buffer->shape[axis];
      if (length->type == DType::Int32 && length->operands.empty()) {
        offsets.need_low(indices[axis]);
      } else {
        offsets.need_all(indices[axis] = cast(DType::Int64, indices[axis]));
      }
    }
    return indices;
  };
  const auto widen_region = [&](const Region& region) {
    return Region{region.buffer, widened(region.buffer, region.starts), region.extents};
  };
  const Stmt body = rewrite_elements(launch.body, [&](const Element& element) {
    return Element{element.buffer, widened(element.buffer, element.indices), element.placed};
  });
  launch.body = offsets.widened(rewrite(body, [&](const Stmt& stmt) {
    if (places_tensor(stmt)) offsets.need_all(stmt.as<Allocate>()->address);
    return map_fields(stmt, {.region = widen_region});
  }));
  return launch;
}

}  // namespace tegula
