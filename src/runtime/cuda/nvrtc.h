#pragma once

#include <climits>
#include <string>
#include <vector>

#include "support/artifact.h"
#include "support/report.h"

namespace tegula::cuda {

/// Compiles an artifact's text to a cubin for an architecture such as "sm_90a", and puts the compiler's log, with each
/// launch's registers and spills, in `report`. Opens no device.
///
/// NVRTC is opened at the first need; `cuda_version` is the newest major version that will do. Throws UnsupportedError
/// if there is none that knows the architecture and the text's instructions.
std::string compile_cubin(const Artifact& artifact, const std::string& architecture,
                          const std::vector<std::string>& flags, Report& report, int cuda_version = INT_MAX);

/// The PTX from which that cubin is made.
std::string compile_ptx(const Artifact& artifact, const std::string& architecture,
                        const std::vector<std::string>& flags);

/// The version and the file of the NVRTC that `compile_cubin` prefers.
std::string nvrtc_name(int cuda_version);

/// Changes with any NVRTC that `compile_cubin` might use, patch releases included. If there is none, the error names
/// `architecture`.
std::string nvrtc_identity(int cuda_version, const std::string& architecture);

}  // namespace tegula::cuda
