// Programs that were written for nvcc pass its flags, many of which NVRTC and the host's compiler refuse.
#pragma once

#include <string>
#include <vector>

namespace tegula::cuda {

/// The flags as NVRTC spells them, less those about the host's code, linking or the architecture, which the target
/// sets. $TEGULA_LINE_INFO adds the one for line information.
std::vector<std::string> flags_for_nvrtc(const std::vector<std::string>& flags);
/// Whether NVRTC would make a table of lines, for profilers and debuggers.
bool wants_line_information(const std::vector<std::string>& flags);
/// The flags that are not nvcc's own.
std::vector<std::string> flags_for_host(const std::vector<std::string>& flags);

}  // namespace tegula::cuda
