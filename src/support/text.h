#pragma once

#if __has_include(<fmt/base.h>)
#include <fmt/base.h>
#else
#include <fmt/core.h>
#endif

#include <string>
#include <string_view>
#include <vector>

namespace tegula {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

/// {fmt}'s formatting. Its implementation is compiled once, in text.cpp, which keeps every other file quick to build.
template <class... Arguments>
std::string text(fmt::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
#if FMT_VERSION >= 110100
  return format_arguments(pattern.get(), fmt::make_format_args(arguments...));
#else
  return format_arguments(pattern, fmt::make_format_args(arguments...));
#endif
}

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

}  // namespace tegula
