#include "support/sections.h"

#include <algorithm>
#include <set>

#include "support/source_text.h"
#include "support/text.h"

namespace tegula {
namespace {

using Words = std::set<std::string_view>;

/// Those that follow `prefix`.
Words words_in(std::string_view code, std::string_view prefix = "") {
  Words words;
  for (const std::string_view word : identifiers_in(code)) {
    if (code.substr(0, word.data() - code.data()).ends_with(prefix)) words.insert(word);
  }
  return words;
}

/// The sections of `file` that define any of `needed`, to which the names that they use are added.
std::string sections_of(std::string_view file, Words& needed) {
  constexpr std::string_view kLabel = "\n// for:";
  std::string kept;
  while (!file.empty()) {
    const size_t label = file.rfind(kLabel);
    if (label == std::string_view::npos) return std::string(file) + kept;
    const size_t start = file.find('\n', label + 1);
    const std::string_view section = file.substr(start);
    // A long list goes on over several labels.
    size_t first = label;
    while (file.substr(file.rfind('\n', first - 1)).starts_with(kLabel)) first = file.rfind('\n', first - 1);
    Words names = words_in(file.substr(first, start - first));
    names.erase("for");
    if (names.empty() || std::ranges::any_of(names, [&](std::string_view name) { return needed.contains(name); })) {
      needed.merge(words_in(section));
      kept.insert(0, section);
    }
    file = file.substr(0, first);
  }
  return kept;
}

}  // namespace

std::string needed_sections(std::span<const std::string_view> files, std::string_view kernels,
                            std::string_view inside) {
  Words needed = words_in(kernels, "tg::");
  needed.merge(words_in(inside));
  std::string prelude;
  for (auto file = files.rbegin(); file != files.rend(); ++file) prelude.insert(0, sections_of(*file, needed) + "\n");
  return prelude;
}

}  // namespace tegula
