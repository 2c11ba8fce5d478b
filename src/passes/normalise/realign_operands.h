#pragma once

#include "ir/program.h"
#include "support/report.h"
#include "target/target.h"

namespace tegula {

/// Puts a launch before each that would load tiles of a misaligned tensor many times over, to copy that tensor into an
/// aligned workspace. Runs once the program knows its tensors' alignments.
Program realign_operands(Program program, const Target& target, Report& report);

}  // namespace tegula
