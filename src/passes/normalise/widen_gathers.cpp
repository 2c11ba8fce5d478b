// Where a tensor may be huge, makes the sums and products of data in its indices 64 bits wide. Runs before any guard is
// made from an index, since a guard would not show that its data is one.
#include "analysis/dependence.h"
#include "analysis/spans.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

Expr with_wide_steps(const Expr& index) {
  if (index->type != DType::Int32 && index->type != DType::Int64) return index;
  Exprs operands = index->operands;
  if (index->op == Op::Cast && operands[0]->type == DType::Int32) return with_wide_steps(operands[0]);
  if (!can_overflow(index->op)) return cast(DType::Int64, index);
  for (Expr& operand : operands) operand = with_wide_steps(operand);
  return with_operands(index, std::move(operands));
}

}  // namespace

Launch widen_gathers(Launch launch, const Context& context) {
  if (!launch.body || !may_be_huge(context.program)) return launch;
  const Dependence on_data(launch.body, [](const Expr& node) { return node->op == Op::Load; });
  const auto widened = [&](const Buffer& buffer, Exprs indices) {
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      const Expr& length = buffer->shape[axis];
      const bool is_short = length->type == DType::Int32 && length->operands.empty();
      if (!is_short && on_data.of(indices[axis])) indices[axis] = with_wide_steps(indices[axis]);
    }
    return indices;
  };
  const auto widen_region = [&](const Region& region) {
    return Region{region.buffer, widened(region.buffer, region.starts), region.extents};
  };
  const Stmt body = rewrite_elements(launch.body, [&](const Element& element) {
    return Element{element.buffer, widened(element.buffer, element.indices)};
  });
  launch.body = rewrite(body, [&](const Stmt& stmt) { return map_fields(stmt, {.region = widen_region}); });
  return launch;
}

}  // namespace tegula
