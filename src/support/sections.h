#pragma once

#include <span>
#include <string>
#include <string_view>

namespace tegula {

/// The files of a prelude, joined, with only the sections that `kernels` needs, or `inside`, which is code in namespace
/// tg. A section starts with a line
/// `// for: names`; one that lists no name is always kept, as is the text before the first.
std::string needed_sections(std::span<const std::string_view> files, std::string_view kernels,
                            std::string_view inside = {});

}  // namespace tegula
