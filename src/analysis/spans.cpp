#include "analysis/spans.h"

#include <algorithm>

namespace tegula {

Expr span_of(const Buffer& tensor) {
  const Exprs strides = strides_of(tensor);
  Expr span = integer(1, DType::Int64);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const Expr magnitude = maximum(strides[axis], integer(0, DType::Int64) - strides[axis]);
    span = span + (cast(DType::Int64, tensor->shape[axis]) - 1) * magnitude;
  }
  return span;
}

bool may_be_huge(const Buffer& tensor, const Program& program) {
  if (tensor->at_address) return program.may_place_huge;
  const Expr span = span_of(tensor);
  if (const auto known = span.constant()) return *known > kSmallSpan;
  return std::ranges::none_of(
      program.assumptions, [&](const Assumption& fact) { return fact.most <= kSmallSpan && same(fact.value, span); });
}

bool may_be_huge(const Program& program) {
  const auto is_huge = [&](const Buffer& tensor) { return tensor && may_be_huge(tensor, program); };
  return program.may_place_huge || std::ranges::any_of(program.workspaces, is_huge) ||
         std::ranges::any_of(program.parameters, is_huge, &Parameter::tensor);
}

}  // namespace tegula
