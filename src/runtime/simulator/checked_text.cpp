#include "runtime/simulator/checked_text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <sstream>

#include "support/text.h"

namespace tegula::simulator {
namespace {

constexpr size_t kAbsent = std::string::npos;

bool is_letter(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

/// The first of `wanted`, from `start` on, that stands outside any brackets; a closing one counts as outside its own.
size_t find_outside_brackets(std::string_view line, size_t start, std::string_view wanted) {
  int depth = 0;
  for (size_t at = start; at < line.size(); at++) {
    if (line[at] == ')' || line[at] == ']') depth--;
    if (depth == 0 && wanted.find(line[at]) != kAbsent) return at;
    if (line[at] == '(' || line[at] == '[') depth++;
  }
  return kAbsent;
}

/// `array[index] = value;` becomes `*(array + (index)) = value;`, also after the head of a loop.
void respell_write(std::string& line, size_t start) {
  if (line.compare(start, 5, "for (") == 0) {
    const size_t head_end = find_outside_brackets(line, start, ")");
    if (head_end == kAbsent) return;
    start = head_end + 2;
  }
  const size_t open = find_outside_brackets(line, start, " [");
  if (open == kAbsent || open == start || line[open] != '[') return;
  const size_t close = find_outside_brackets(line, open, "]");
  if (close == kAbsent || line.compare(close, 4, "] = ") != 0) return;
  line.replace(close, 1, "))").replace(open, 1, " + (").insert(start, "*(");
}

/// The variables in scope that have become arrays of one element.
class Variables {
 public:
  /// Respells a line's declaration of one, and its uses of any.
  void respell(std::string& line, size_t indent) {
    std::erase_if(indents_, [&](const auto& entry) { return entry.second > indent; });
    if (!indents_.empty()) respell_uses(line);
    constexpr std::array<std::string_view, 5> kBuiltIn{"bool", "int", "float", "double", "half"};
    constexpr std::string_view kConst = "const ";
    const bool is_constant = line.compare(indent, kConst.size(), kConst) == 0;
    const size_t start = indent + (is_constant ? kConst.size() : 0);
    const size_t space = line.find(' ', start);
    if (space == kAbsent || !line.ends_with(';')) return;
    const size_t end = std::find_if_not(line.begin() + space + 1, line.end(), is_letter) - line.begin();
    const std::string type = line.substr(start, space - start);
    const std::string name = line.substr(space + 1, end - space - 1);
    const std::string rest = line.substr(end);
    // A constant that is made from no array can hold nothing unwritten.
    const bool declares =
        is_constant ? rest.starts_with(" = ") && rest.find('[') != kAbsent : rest == ";" || rest == " TG_DEFINED;";
    const bool is_number = std::ranges::count(kBuiltIn, type) != 0 ||
                           (type.starts_with("tg::") && std::all_of(type.begin() + 4, type.end(), is_letter));
    if (!declares || !is_number) return;
    indents_[name] = indent;
    line.replace(indent, kAbsent, text("alignas(16) tg::Local<{}, 1> {};", type, name));
    if (is_constant) line += text(" *({} + 0){}", name, rest);
  }

 private:
  void respell_uses(std::string& line) const {
    for (size_t at = 0; at < line.size();) {
      if (line[at] == '"') {
        for (at++; at < line.size() && line[at] != '"';) at += line[at] == '\\' ? 2 : 1;
      }
      if (at >= line.size() || !is_letter(line[at])) {
        at++;
        continue;
      }
      const size_t end = std::find_if_not(line.begin() + at, line.end(), is_letter) - line.begin();
      const char before = at > 0 ? line[at - 1] : ' ';
      if (before != ':' && before != '.' && indents_.contains(line.substr(at, end - at))) {
        before == '&' ? line.erase(at - 1, 1) : line.insert(end, "[0]");
      }
      at = end;
    }
  }

  std::map<std::string, size_t> indents_;  ///< Of each one's declaration.
};

}  // namespace

std::string with_checked_writes(std::string_view listing, bool everywhere) {
  std::istringstream lines{std::string(listing)};
  std::string respelt;
  Variables variables;
  bool in_kernel = false;
  for (std::string line; std::getline(lines, line); respelt += line + '\n') {
    const size_t indent = line.find_first_not_of(' ');
    if (indent == kAbsent || line[indent] == '/' || line[indent] == '#') continue;
    // A kernel in foreign source is left alone, since its statements may have any form.
    in_kernel =
        in_kernel || line.starts_with("[[max_total_threads") ||
        (line.starts_with("extern \"C\" __global__ void __launch_bounds__(") && line.find(')') + 1 == line.size());
    if (in_kernel) variables.respell(line, indent);
    if (in_kernel || everywhere) respell_write(line, indent);
    if (line == "}") in_kernel = false;
  }
  return respelt;
}

}  // namespace tegula::simulator
