// The phase that writes out what each thread does, down to an emitter's loops, instructions and offsets.
#pragma once

#include "passes/shared/context.h"

namespace tegula {

Pass cheapen_casts;
Pass test_addresses;
Pass lower_tiles;
Pass draw_tickets;
Pass copy_words;
Pass pair_conversions;
Pass sink_products;
Pass follow_rows;
Pass order_blocks;
Pass place_accesses;
Pass simplify;
Pass unroll_loads;
Pass report_accesses;
Pass widen_indices;
Pass wrap_integers;
Pass hoist_divisions;
Pass cheapen_divisions;

}  // namespace tegula
