#pragma once

#include "ir/program.h"
#include "support/artifact.h"
#include "target/target.h"

namespace tegula {

/// The narrowest atomic of Metal and Vulkan.
constexpr int kWordBits = 32;

/// All of a lowered program's artifact that does not depend on the dialect. An emitter adds `source`, and each
/// launch's `entry` and `tensor_maps`.
Artifact plan_artifact(const Program& program, const Target& target);

bool starts_early(const Launch& launch);
/// Whether a launch that still runs when `launch`, one of the program's, starts may write `tensor`.
bool may_still_change(const Buffer& tensor, const Launch& launch, const Program& program);

/// An integer expression of `program`'s symbols and scalar parameters, for the runtime to evaluate.
Formula formula_of(const Expr& expr, const Program& program, const SourceLocation& where = {});

/// What every entry point takes before its tensor maps: the parameters, the size symbols, then the workspaces.
std::vector<Parameter> entry_arguments(const Program& program);

}  // namespace tegula
