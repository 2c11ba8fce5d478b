// Texts that change whenever a program, a library or the processor does. They tell what made a piece of cached code.
#pragma once

#include <cstdint>
#include <string>

struct stat;

namespace tegula {

int64_t nanoseconds_modified(const struct stat& status);

/// A file's path, size and time of modification, after links. For what is no file, `path` itself.
std::string file_identity(const std::string& path);

/// The file of the loaded library or program that holds `address`.
std::string library_path(const void* address);

/// The file of the library of that name, if the process has it open already; else empty.
std::string open_library_path(const std::string& name);

/// The file that opening a library by this path or name would give, found without opening it; empty if none is seen.
std::string find_library(const std::string& name);

/// Of the loaded library or program that holds `address`: the linker's hash of its contents, read from memory, so that
/// a file replaced since is not mistaken for it. Without such a hash, its `file_identity`.
std::string library_identity(const void* address);

/// The host processor's name; its model and the instruction sets that it has; and those alone, or on a Mac its name.
std::string processor_name();
std::string processor_features();
std::string instruction_sets();

}  // namespace tegula
