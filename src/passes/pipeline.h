#pragma once

#include <functional>
#include <string_view>

#include "ir/program.h"
#include "support/report.h"
#include "target/target.h"

namespace tegula {

/// A kernel is compiled for the usual call, and again, on demand, for any other.
enum class Variant : uint8_t {
  Aligned,  ///< May assume aligned addresses and strides, and sizes that are neither zero nor huge.
  General,  ///< May assume only that no size is huge.
  Huge,     ///< Assumes nothing.
};

/// Is shown the program as built, and then after each pass with only the launch that the pass worked on.
using PassObserver = std::function<void(std::string_view pass, const Program& program)>;

/// Takes a program from the builder down to what `target`'s emitter prints: placed elements, one grid axis, and no tile
/// operation. Verifies the IR after each pass if TEGULA_VERIFY is set.
Program run_pipeline(Program program, const Target& target, Variant variant, Report& report,
                     const PassObserver& observer = {});

}  // namespace tegula
