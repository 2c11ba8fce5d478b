// The phase that decides which thread holds each element and runs each iteration.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass spell_copies;
Pass infer_layouts;
Pass combine_partials;

}  // namespace tegula
