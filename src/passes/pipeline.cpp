#include "passes/pipeline.h"

#include <cstdlib>

#include "ir/verify.h"
#include "passes/passes.h"

namespace tegula {
namespace {

struct Pass {
  std::string_view name;
  Launch (*run)(Launch, const Context&);
};

#define PASS(function) \
  Pass { #function, function }

const std::vector<Pass> kForTasks{
    PASS(use_fast_math),
    PASS(order_blocks),
    PASS(lower_tasks),
    PASS(prepare_inner_loops),
    PASS(place_accesses),
    PASS(simplify),
};

const std::vector<Pass> kForThreads{
    PASS(use_fast_math),
    PASS(order_blocks),
    PASS(place_accesses),
    PASS(simplify),
};

}  // namespace

Program run_pipeline(Program program, const Target& target, Variant variant, Report& report,
                     const PassObserver& observer) {
  const bool verifies = std::getenv("TEGULA_VERIFY") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  const auto finish = [&](std::string_view stage) {
    if (observer) observer(stage, program);
    if (verifies) verify(program, stage);
  };
  finish("build");
  program = assume_alignment(std::move(program), target, variant);
  const Context context{program, target, report};
  for (const Pass& pass : target.blocks_are_tasks ? kForTasks : kForThreads) {
    for (Launch& launch : program.launches) launch = pass.run(launch, context);
    finish(pass.name);
  }
  return program;
}

}  // namespace tegula
