#pragma once

#include <string>
#include <vector>

#include "support/artifact.h"
#include "support/report.h"

namespace tegula::hip {

/// Compiles an artifact's text to a code object for an architecture such as "gfx942", and puts the compiler's log, with
/// each launch's registers and spills, in `report`. Opens no device.
///
/// hiprtc is opened at the first need. Throws UnsupportedError if there is none, or if it lacks the architecture.
std::string compile_code_object(const Artifact& artifact, const std::string& architecture,
                                const std::vector<std::string>& flags, Report& report);

/// The file of that hiprtc, whose name holds its release.
std::string hiprtc_name();
/// Changes whenever that file does. It opens nothing.
std::string hiprtc_identity();

}  // namespace tegula::hip
