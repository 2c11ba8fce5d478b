// How far a tensor's offsets reach, which decides how many bits its indices need.
#pragma once

#include "ir/program.h"

namespace tegula {

/// Offsets are computed for elements a little outside a tensor too, before their guards are tested.
constexpr int64_t kSmallSpan = int64_t{1} << 30;

/// One more than the largest offset.
Expr span_of(const Buffer& tensor);
/// Whether the program's assumptions leave room for a tensor with offsets beyond 32 bits.
bool may_be_huge(const Program& program);
/// The same for one of its tensors.
bool may_be_huge(const Buffer& tensor, const Program& program);

}  // namespace tegula
