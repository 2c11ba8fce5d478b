#include "runtime/cuda/headers.h"

#include <filesystem>

#include "support/text.h"

namespace tegula::cuda {
namespace {

constexpr const char* kIntegerTypes = R"(#pragma once
namespace std {
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
typedef long long intptr_t;
typedef unsigned long long uintptr_t;
using ::ptrdiff_t, ::size_t;
}
using std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::intptr_t;
using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t, std::uintptr_t;
#define INT32_MIN (-2147483647 - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295u
#define INT64_MIN (-9223372036854775807ll - 1)
#define INT64_MAX 9223372036854775807ll
#define UINT64_MAX 18446744073709551615ull
)";

constexpr const char* kMathematics = R"(#pragma once
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define M_PI 3.141592653589793
namespace std {
using ::abs, ::ceil, ::copysign, ::cos, ::erf, ::exp, ::exp2, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::isfinite, ::isinf;
using ::isnan, ::log, ::log1p, ::log2, ::pow, ::rint, ::round, ::sin, ::sqrt, ::tan, ::tanh, ::trunc;
}
)";

}  // namespace

const std::map<std::string, std::string>& standard_headers() {
  static const auto headers = [] {
    std::map<std::string, std::string> all{{"stdint.h", kIntegerTypes}, {"math.h", kMathematics}};
    for (const char* name : {"cstdint", "cstddef", "stddef.h"}) all[name] = "#include <stdint.h>\n";
    all["cmath"] = "#include <math.h>\n";
    // NVRTC has built in what device code takes from these.
    for (const char* name : {"assert.h", "cassert", "stdio.h", "cstdio", "stdlib.h", "cstdlib", "string.h", "cstring",
                             "cuda.h", "cuda_runtime.h"}) {
      all[name] = "\n";
    }
    for (const char* name : {"type_traits", "limits", "utility", "climits", "cfloat"}) {
      all[name] = text(
          "#include <cuda/std/{}>\nnamespace cuda::std {{}}\nnamespace std {{ using namespace cuda::std; }}\n", name);
    }
    all["limits.h"] = "#include <climits>\n";
    all["float.h"] = "#include <cfloat>\n";
    return all;
  }();
  return headers;
}

std::vector<std::string> toolkit_header_folders(const std::string& library) {
  const std::filesystem::path home = std::filesystem::path(library).parent_path().parent_path();
  std::vector<std::string> found;
  // A toolkit's, conda's, and those of NVIDIA's pip packages for CUDA 12, which each have a folder.
  for (const char* part : {"include", "include/cccl", "../cuda_runtime/include", "../cuda_cccl/include"}) {
    std::error_code failure;
    if (is_directory(home / part, failure)) found.push_back((home / part).string());
  }
  return found;
}

}  // namespace tegula::cuda
