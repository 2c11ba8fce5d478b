// The phase that leaves fewer ways to say each thing, so that later phases need know only one.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

/// Comes before the passes, for the whole program.
Program assume_alignment(Program program, const Clashes& clashes, const Target& target, const Variant& variant,
                         Report& report);

Pass fit_launch;
Pass drop_product_waits;
Pass count_loops;
Pass count_spans;
Pass widen_quotients;
Pass mark_hashes;
Pass widen_gathers;
Pass skip_idle_stores;
Pass check_indices;
Pass check_tiles;
Pass clear_accumulators;
Pass fit_scales;
Pass pack_nibbles;
Pass gather_sums;
Pass gather_lanes;
Pass split_pairs;
Pass find_remainders;
Pass use_fast_math;
Pass add_threads;
Pass drop_threads;
Pass fit_instructions;
Pass fit_warps;
Pass lower_matrix_operations;
Pass expand_reductions;
Pass privatise_fragments;
Pass split_variables;
Pass spread_stores;
Pass normalise_loops;
Pass trace_gathers;
Pass adopt_views;
Pass find_copies;
Pass bypass_tiles;
Pass rotate_rows;

}  // namespace tegula
