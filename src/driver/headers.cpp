#include "driver/headers.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "ir/foreign_calls.h"
#include "support/source_text.h"

namespace tegula {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostInlinedBytes = size_t{64} << 20;
constexpr const char* kWithoutTemplates = "write that part in Tegula's language, or in plain CUDA C++";

/// The value of a flag with one of these names, which is joined to it or is the next flag. Moves `index` past it.
std::optional<std::string> flag_value(const std::vector<std::string>& flags, size_t& index,
                                      std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (!flags[index].starts_with(name)) continue;
    const std::string rest = flags[index].substr(name.size());
    if (!rest.empty()) return rest.substr(rest.starts_with('=') ? 1 : 0);
    if (index + 1 < flags.size()) return flags[++index];
  }
  return std::nullopt;
}

class HeaderInliner {
 public:
  HeaderInliner(std::vector<fs::path> folders, SourceLocation where)
      : folders_(std::move(folders)), where_(std::move(where)) {}

  /// `folder` is that of the file that holds `source`. `always` says that no `#if` surrounds it.
  std::string expand(const std::string& source, const fs::path& folder, bool always) {
    std::istringstream lines(source), bare_lines(without_comments(source));
    std::string result;
    int depth = guard_of(source) == Guard::Macro ? -1 : 0;
    for (std::string line, bare; std::getline(lines, line) && std::getline(bare_lines, bare);) {
      const std::vector<std::string_view> words = directive(bare);
      const std::string_view kind = words.empty() ? "" : words[0];
      depth += kind.starts_with("if") ? 1 : kind == "endif" ? -1 : 0;
      if (kind == "pragma" && words.size() == 2 && words[1] == "once") line.clear();
      if (kind == "include") line = include(bare, folder, always && depth <= 0).value_or(line);
      result += line + '\n';
    }
    return result;
  }

  /// The text of a header of the user's, or nothing for one that is the device compiler's to find.
  std::optional<std::string> header(const std::string& name, const fs::path& folder, bool always) {
    std::vector<fs::path> candidates;
    if (!folder.empty()) candidates.push_back(folder / name);
    for (const fs::path& other : folders_) candidates.push_back(other / name);
    std::error_code failure;
    const auto found =
        std::ranges::find_if(candidates, [&](const fs::path& one) { return is_regular_file(one, failure); });
    if (found == candidates.end()) return std::nullopt;
    const fs::path path = fs::weakly_canonical(*found, failure);
    if (settled_.contains(path) || !open_.insert(path).second) return "";

    std::ifstream file(path, std::ios::binary);
    if (!file) throw Error(where_, "cannot read the header {}", path.string());
    const std::string source(std::istreambuf_iterator<char>(file), {});
    if ((bytes_ += source.size()) > kMostInlinedBytes) {
      throw UnsupportedError(where_, "the headers of the foreign source pass the limit of {} bytes", kMostInlinedBytes);
    }
    const Guard guard = guard_of(source);
    if (always && guard != Guard::None) settled_.insert(path);
    std::string body = expand(source, path.parent_path(), always);
    open_.erase(path);
    if (guard != Guard::Pragma) return body;
    const size_t number = numbers_.try_emplace(path, numbers_.size()).first->second;
    return text("#ifndef TG_HEADER_{0}\n#define TG_HEADER_{0}\n{1}#endif", number, body);
  }

 private:
  /// What keeps a header from being read twice.
  enum class Guard : uint8_t { None, Pragma, Macro };

  /// The words of a preprocessor's line; none for other lines.
  static std::vector<std::string_view> directive(std::string_view line) {
    const size_t start = line.find_first_not_of(" \t");
    return identifiers_in(start != std::string_view::npos && line[start] == '#' ? line : "");
  }

  static Guard guard_of(const std::string& source) {
    const std::string code = without_comments(source);
    const std::vector<std::string_view> words = identifiers_in(code);
    constexpr std::array<std::string_view, 2> kOnce{"pragma", "once"};
    if (std::search(words.begin(), words.end(), kOnce.begin(), kOnce.end()) != words.end()) return Guard::Pragma;
    if (words.size() < 4 || words[0] != "ifndef" || words[2] != "define" || words[1] != words[3]) return Guard::None;
    int depth = 0;
    std::istringstream lines(code);
    bool closed = false;
    for (std::string line; std::getline(lines, line);) {
      if (closed && !identifiers_in(line).empty()) return Guard::None;
      if (const auto parts = directive(line); !parts.empty()) {
        depth += parts[0].starts_with("if") ? 1 : parts[0] == "endif" ? -1 : 0;
        closed = depth == 0;
      }
    }
    return Guard::Macro;
  }

  std::optional<std::string> include(const std::string& line, const fs::path& folder, bool always) {
    const size_t open = line.find_first_of("\"<");
    const size_t close = line.find_last_of("\">");
    if (open == std::string::npos || close <= open) {
      // Such a file could change, and the cache's key would not.
      return R"(#error "an #include must spell out the name of its file")";
    }
    const std::string name = line.substr(open + 1, close - open - 1);
    // These two are mostly wanted for the names of element types, which the source has anyway.
    if (name == "tl_templates/cuda/common.h" || name == "tl_templates/cuda/cuda_fp8.h") return "";
    if (name.starts_with("tl_templates/") && always) {
      throw UnsupportedError(where_, "the foreign source includes <{}>, one of TileLang's own C++ templates", name)
          .hint(kWithoutTemplates);
    }
    std::optional<std::string> found = header(name, line[open] == '"' || name.starts_with('/') ? folder : "", always);
    if (!found && always && (name.starts_with("cute/") || name.starts_with("cutlass/"))) {
      throw UnsupportedError(where_, "the foreign source includes <{}>, which comes with TileLang's C++ templates",
                             name)
          .hint("name the folder of a copy of CUTLASS with -I in compile_flags");
    }
    return found;
  }

  std::vector<fs::path> folders_;
  SourceLocation where_;
  std::set<fs::path> open_;
  std::set<fs::path> settled_;  ///< Guarded, and sure to have been read.
  std::map<fs::path, size_t> numbers_;
  size_t bytes_ = 0;
};

void refuse_missing_templates(const Stmts& calls, const std::vector<std::string>& sources) {
  std::set<std::string_view> defined;
  for (const std::string& source : sources)
    std::ranges::copy(identifiers_in(source), std::inserter(defined, defined.end()));
  for (const Stmt& call : calls) {
    const std::string_view symbol = call.as<Foreign>()->symbol;
    const std::vector<std::string_view> words = identifiers_in(symbol.substr(0, symbol.find('<')));
    if (words.size() < 2 || defined.contains(words.back())) continue;
    if (words[0] != "tl" && words[0] != "cute" && words[0] != "cutlass") continue;
    throw UnsupportedError(call.where(), "`{}` is in no imported source, and TileLang's own C++ templates are not here",
                           symbol)
        .hint(kWithoutTemplates);
  }
}

}  // namespace

void inline_headers(Program& program, std::vector<std::string>& flags) {
  const Stmts calls = foreign_calls(program);
  std::vector<fs::path> folders;
  std::vector<std::string> first, others, sources;
  for (size_t index = 0; index < flags.size(); ++index) {
    if (const auto folder = flag_value(flags, index, {"-I", "--include-path", "-isystem"})) {
      folders.emplace_back(*folder);
    } else if (const auto file = flag_value(flags, index, {"-include", "--pre-include"})) {
      // What a call needs from TileLang's templates is reported with that call.
      if (!file->starts_with("tl_templates/")) first.push_back(*file);
    } else if (const auto macro = calls.empty() ? std::nullopt : flag_value(flags, index, {"-D", "--define-macro"})) {
      const size_t equals = macro->find('=');
      sources.push_back(text("#define {} {}", macro->substr(0, equals),
                             equals == std::string::npos ? "1" : macro->substr(equals + 1)));
    } else {
      others.push_back(flags[index]);
    }
  }
  flags = std::move(others);
  if (calls.empty()) return program.sources.clear();

  HeaderInliner inliner(std::move(folders), calls.front().where());
  for (const std::string& name : first) {
    sources.push_back(inliner.header(name, ".", true).value_or(text("#include <{}>", name)));
  }
  for (const std::string& source : program.sources) sources.push_back(inliner.expand(source, ".", true));
  program.sources = std::move(sources);
  refuse_missing_templates(calls, program.sources);
}

}  // namespace tegula
