#include "passes/shared/opaque_tiles.h"

#include <gtest/gtest.h>

#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/layouts/layouts.h"
#include "passes/lower/lower.h"
#include "passes/overlap/overlap.h"
#include "passes/select/select.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

/// Two accumulators of one size, the second of which is first used after the last use of the first.
Launch two_products_in_turn() {
  const Buffer output = make_buffer("C", DType::Float32, Scope::Global, {32, 32});
  const Region operand = Region::whole(make_buffer("a", DType::Float16, Scope::Shared, {32, 32}));
  Stmts body;
  for (const char* name : {"first", "second"}) {
    const Buffer sums = make_buffer(name, DType::Float32, Scope::Fragment, {32, 32});
    body.emplace_back(Gemm{.a = operand, .b = operand, .c = Region::whole(sums), .clear = boolean(true)},
                      SourceLocation());
    body.push_back(copy_whole(sums, output, {}));
  }
  return {.blocks = {Var("block")}, .grid = {1}, .threads = 32, .body = block(body)};
}

BufferSet arrays_of_tiles(const Launch& launch) {
  BufferSet arrays = buffers_in(launch.body);
  std::erase_if(arrays, [](const Buffer& buffer) { return !buffer->tiles; });
  return arrays;
}

TEST(OpaqueTiles, MemoryPlanningLeavesFragmentsAndTheirFactsAloneWhereverItRuns) {
  const Program program;
  const Target target = Target::named("vulkan");
  Report report;
  const Context context{program, target, report};

  Launch launch = two_products_in_turn();
  const BufferSet written = buffers_in(launch.body);
  launch = plan_memory(launch, context);
  for (const Buffer& buffer : written)
    EXPECT_EQ(buffers_in(launch.body).contains(buffer), buffer->scope != Scope::Shared);

  for (const auto pass : {select_units, feed_opaque_units, spell_copies, infer_layouts, hold_in_matrices}) {
    launch = pass(launch, context);
  }
  const BufferSet inferred = arrays_of_tiles(launch);
  EXPECT_EQ(arrays_of_tiles(plan_memory(launch, context)), inferred);
  std::vector<std::string> names;
  for (const Buffer& array : inferred) {
    names.push_back(array->name);
    const MatrixTiles& facts = array->tiles.value();
    EXPECT_EQ(facts.role, MatrixTiles::Role::Accumulator);
    EXPECT_EQ(std::pair(facts.rows(), facts.columns()), std::pair(16, 16));
    EXPECT_EQ(facts.unit->family, MatrixUnit::Family::CooperativeKhr);
  }
  EXPECT_EQ(names, (std::vector<std::string>{"first", "second"}));

  launch = lower_tiles(plan_memory(launch, context), context);
  EXPECT_EQ(arrays_of_tiles(plan_memory(launch, context)), arrays_of_tiles(launch));
}

}  // namespace
}  // namespace tegula
