#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/shared_library.h"

namespace tegula {

/// Compiles C++20 text with `-std=c++20 -fPIC -shared` and then `flags`, and gives the library's bytes.
///
/// The compiler is $CXX, else the first of c++, g++ and clang++ on the PATH. Throws UnsupportedError if there is none,
/// and Error, with the compiler's messages, if it fails. Safe to call from several threads; leaves no file behind.
std::string compile_shared_library(std::string_view source, const std::vector<std::string>& flags);

/// Opens a library from its bytes. Each call makes a copy with variables of its own.
SharedLibrary open_shared_library(std::string_view bytes);

/// That compiler's path, with any arguments that $CXX gives it.
std::string host_compiler_name();

/// Changes with that compiler, and with the processor. Runs no program.
std::string host_compiler_identity();

}  // namespace tegula
