// Texts that change whenever a program, a library or the processor does. They tell what made a piece of cached code.
#pragma once

#include <cstdint>
#include <string>

struct stat;

namespace tegula {

int64_t nanoseconds_modified(const struct stat& status);

/// A file's path, size and time of modification, after links.
std::string file_identity(const std::string& path);

/// Of the loaded library or program that holds `address`: the linker's hash of its contents, read from memory, so that
/// a file replaced since is not mistaken for it. Without such a hash, its `file_identity`.
std::string library_identity(const void* address);

/// The host processor's name, and the instruction sets that it has.
std::string processor_name();
std::string processor_features();

}  // namespace tegula
