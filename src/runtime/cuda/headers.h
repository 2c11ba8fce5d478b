// The headers that foreign source may include. NVRTC has none of its own, and cannot read the host's.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace tegula::cuda {

/// Stand-ins for the headers of C and C++ that device code uses, by name.
const std::map<std::string, std::string>& standard_headers();
/// Where CUDA's headers, such as cuda_fp16.h, were installed beside this NVRTC library.
std::vector<std::string> toolkit_header_folders(const std::string& library);

}  // namespace tegula::cuda
