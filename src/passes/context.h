#pragma once

#include "analysis/facts.h"
#include "ir/program.h"
#include "support/report.h"
#include "target/target.h"

namespace tegula {

/// What a pass over one launch may consult.
struct Context {
  const Program& program;
  const Target& target;
  Report& report;

  /// What holds on entry to `launch`.
  Facts facts(const Launch& launch) const {
    return Facts::on_entry(program, launch)
        .within(launch.lane, target.warp_size)
        .within(launch.warp, ceil_divide(launch.threads, target.warp_size));
  }
};

}  // namespace tegula
