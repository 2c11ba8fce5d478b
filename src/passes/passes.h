// Every pass, in the order of the pipeline. Each one's file says what it does and why it sits where it does.
#pragma once

#include "passes/context.h"
#include "passes/pipeline.h"

namespace tegula {

Program assume_alignment(Program program, const Target& target, Variant variant);

Launch use_fast_math(Launch launch, const Context& context);
Launch order_blocks(Launch launch, const Context& context);
Launch lower_tasks(Launch launch, const Context& context);
Launch prepare_inner_loops(Launch launch, const Context& context);
Launch place_accesses(Launch launch, const Context& context);
Launch simplify(Launch launch, const Context& context);

}  // namespace tegula
