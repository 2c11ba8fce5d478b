// Every pass, in the order of the pipeline. Each one's file says what it does and why it sits where it does.
#pragma once

#include "passes/context.h"
#include "passes/pipeline.h"

namespace tegula {

Program assume_alignment(Program program, const Target& target, Variant variant);

Launch mark_hashes(Launch launch, const Context& context);
Launch widen_gathers(Launch launch, const Context& context);
Launch use_fast_math(Launch launch, const Context& context);
Launch add_threads(Launch launch, const Context& context);
Launch fit_warps(Launch launch, const Context& context);
Launch lower_matrix_operations(Launch launch, const Context& context);
Launch read_operands_directly(Launch launch, const Context& context);
Launch fold_clears(Launch launch, const Context& context);
Launch expand_reductions(Launch launch, const Context& context);
Launch split_variables(Launch launch, const Context& context);
Launch normalise_loops(Launch launch, const Context& context);
Launch stage_operands(Launch launch, const Context& context);
Launch select_units(Launch launch, const Context& context);
Launch place_shared(Launch launch, const Context& context);
Launch feed_opaque_units(Launch launch, const Context& context);
Launch drop_staging(Launch launch, const Context& context);
Launch form_teams(Launch launch, const Context& context);
Launch prefetch(Launch launch, const Context& context);
Launch prefetch_in_registers(Launch launch, const Context& context);
Launch spell_copies(Launch launch, const Context& context);
Launch infer_layouts(Launch launch, const Context& context);
Launch combine_partials(Launch launch, const Context& context);
Launch skip_masks(Launch launch, const Context& context);
Launch order_issue(Launch launch, const Context& context);
Launch stage_stores(Launch launch, const Context& context);
Launch defer_stores(Launch launch, const Context& context);
Launch hold_in_matrices(Launch launch, const Context& context);
Launch place_waits(Launch launch, const Context& context);
Launch plan_memory(Launch launch, const Context& context);
Launch trade_registers(Launch launch, const Context& context);
Launch place_barriers(Launch launch, const Context& context);
Launch take_turns(Launch launch, const Context& context);
Launch widen_barriers(Launch launch, const Context& context);
Launch cheapen_casts(Launch launch, const Context& context);
Launch lower_tiles(Launch launch, const Context& context);
Launch sink_products(Launch launch, const Context& context);
Launch order_blocks(Launch launch, const Context& context);
Launch lower_tasks(Launch launch, const Context& context);
Launch prepare_inner_loops(Launch launch, const Context& context);
Launch place_accesses(Launch launch, const Context& context);
Launch simplify(Launch launch, const Context& context);
Launch widen_indices(Launch launch, const Context& context);
Launch wrap_integers(Launch launch, const Context& context);

}  // namespace tegula
