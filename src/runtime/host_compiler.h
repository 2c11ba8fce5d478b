#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/shared_library.h"

namespace tegula {

/// Compiles C++20 text with `-std=c++20 -fPIC -shared` and then `flags`, and opens the result.
///
/// The compiler is $CXX, else the first of c++, g++ and clang++ on the PATH. Throws UnsupportedError if there is none,
/// and Error, with the compiler's messages, if it fails. Safe to call from several threads; leaves no file behind.
SharedLibrary compile_shared_library(std::string_view source, const std::vector<std::string>& flags);

}  // namespace tegula
