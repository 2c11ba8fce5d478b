// When a kernel is compiled again for more resident blocks, against a stand-in for the device's compiler.
#include "driver/occupancy.h"

#include <gtest/gtest.h>

namespace tegula {
namespace {

/// The blocks asked for in the kernel that is kept. The compiler takes `registers` unless it is held to fewer, and
/// spills under `fewest`.
int blocks_kept(int threads, int64_t grid, int registers, int fewest) {
  Program program;
  program.launches.push_back({.grid = {integer(grid, DType::Int32)}, .threads = threads});
  const Compiled kept = with_most_blocks(program, [&](const Program& asked) {
    Compiled compiled{{.target = Target::named("cuda:sm_90a")}};
    const int blocks = asked.launches.front().blocks_per_processor;
    const int allowed = compiled.lowered.target.processor_registers / threads / std::max(blocks, 1);
    compiled.lowered.report.launches = {
        {.threads = threads, .registers = std::min(registers, allowed), .spilled_bytes = allowed < fewest ? 8 : 0}};
    compiled.binary = std::to_string(blocks);
    return compiled;
  });
  return std::stoi(kept.binary);
}

TEST(Occupancy, AKernelWithoutProductsGetsAThirdMoreBlocks) { EXPECT_EQ(blocks_kept(128, 5000, 80, 60), 8); }
TEST(Occupancy, NotAtThePriceOfSpills) { EXPECT_EQ(blocks_kept(128, 5000, 80, 72), 0); }
TEST(Occupancy, NotIfAllItsBlocksRunAtOnce) { EXPECT_EQ(blocks_kept(128, 200, 80, 60), 0); }
TEST(Occupancy, FewRegistersAreCutToFillTheProcessor) { EXPECT_EQ(blocks_kept(256, 5000, 40, 30), 8); }
TEST(Occupancy, AProcessorThatIsOverHalfFullIsLeftAlone) { EXPECT_EQ(blocks_kept(256, 5000, 48, 30), 0); }

}  // namespace
}  // namespace tegula
