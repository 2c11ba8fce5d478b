// The little that Tegula reads of a user's own C++.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tegula {

/// The text with spaces in place of its comments, so that everything else stays where it was.
std::string without_comments(std::string_view source);
/// Each run of letters, digits and underscores, in order.
std::vector<std::string_view> identifiers_in(std::string_view code);

}  // namespace tegula
