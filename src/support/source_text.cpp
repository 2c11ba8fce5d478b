#include "support/source_text.h"

#include <algorithm>
#include <cctype>

namespace tegula {

std::string without_comments(std::string_view source) {
  std::string code(source);
  bool in_string = false;
  for (size_t at = 0; at < code.size(); ++at) {
    const std::string_view rest = source.substr(at);
    if (rest.starts_with('\\') || rest.starts_with("'\"")) {
      ++at;
    } else if (rest.starts_with('"') || rest.starts_with('\n')) {
      in_string = !in_string && rest.starts_with('"');
    } else if (!in_string && (rest.starts_with("//") || rest.starts_with("/*"))) {
      const size_t end = rest[1] == '/' ? rest.find('\n') : std::min(rest.find("*/", 2), rest.size()) + 2;
      for (const char c : rest.substr(0, end)) code[at++] = c == '\n' ? c : ' ';
      --at;
    }
  }
  return code;
}

std::vector<std::string_view> identifiers_in(std::string_view code) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  std::vector<std::string_view> words;
  for (auto end = code.begin(); end != code.end();) {
    const auto start = std::find_if(end, code.end(), is_letter);
    end = std::find_if_not(start, code.end(), is_letter);
    if (start != end) words.emplace_back(start, end);
  }
  return words;
}

}  // namespace tegula
