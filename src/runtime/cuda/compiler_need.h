#pragma once

#include <array>
#include <string>
#include <string_view>

namespace tegula::cuda {

/// The oldest NVRTC that can compile something.
struct CompilerNeed {
  std::array<int, 2> version = {};  ///< Major and minor.
  std::string reason;               ///< "sm_120", or "float8 mma.sync on sm_89".
};

/// Of CUDA text on an architecture such as "sm_90a".
CompilerNeed compiler_need(std::string_view source, const std::string& architecture);

}  // namespace tegula::cuda
