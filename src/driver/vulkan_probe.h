#pragma once

#include "ir/program.h"
#include "target/target.h"

namespace tegula {

/// `target`, a Vulkan target for the open device, with what a kernel finds of the layouts of its matrices.
///
/// Vulkan leaves them to the driver, but matrices of one type share theirs. So a matrix loaded with each element's
/// position shows which lane holds which. The units stay as they are if sums are held twice, or follow no digits.
/// Each unit is probed once in a process, and not for a program that has no use for the answer.
Target with_probed_units(Target target, const Program& program);

}  // namespace tegula
