#pragma once

#include <string>
#include <vector>

#include "ir/program.h"

namespace tegula {

/// Puts the text of the user's headers into the program's foreign source, in place of the `#include` lines and the
/// `-include` flags that name them, and the macros of `-D` likewise. The cache's key and an export then hold that text,
/// and so does a device whose compiler reads no files. Also refuses source and calls that need TileLang's own C++
/// templates.
void inline_headers(Program& program, std::vector<std::string>& flags);

}  // namespace tegula
