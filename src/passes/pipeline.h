#pragma once

#include <functional>
#include <string_view>

#include "analysis/in_place.h"
#include "passes/shared/context.h"

namespace tegula {

/// Is shown the program as built, and then after each pass with only the launch that the pass worked on.
using PassObserver = std::function<void(std::string_view pass, const Program& program)>;

/// Takes a program from the builder down to what `target`'s emitter prints: placed elements, one grid axis, and no tile
/// operation. Verifies the IR after each pass if TEGULA_VERIFY is set.
Program run_pipeline(Program program, const Clashes& clashes, const Target& target, const Variant& variant,
                     Report& report, const PassObserver& observer = {});

}  // namespace tegula
