#include "driver/cache.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <optional>
#include <sstream>

#include "driver/disk_map.h"
#include "driver/encoding.h"
#include "driver/occupancy.h"
#include "driver/program_key.h"
#include "runtime/identity.h"
#include "support/environment.h"

extern "C" char** environ;  // NOLINT(readability-redundant-declaration): macOS has it in no header.

namespace tegula {
namespace {

std::atomic<bool> is_enabled = true;

/// Taken as the library loads: where it rests on the file, that may be rebuilt while the process lives.
const std::string kThisBuild = library_identity(&is_enabled);

/// Tegula's environment variables, less those known to leave the code alone. A new one counts until it is listed.
std::vector<std::string> switches() {
  constexpr std::array kHarmless{"TEGULA_CACHE_", "TEGULA_TARGET=", "TEGULA_SIMULATE=", "TEGULA_THREADS="};
  std::vector<std::string> found;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const auto starts = [&](const char* prefix) { return variable.starts_with(prefix); };
    if (starts("TEGULA_") && std::ranges::none_of(kHarmless, starts)) found.emplace_back(variable);
  }
  std::ranges::sort(found);
  return found;
}

/// Whether the flag makes a compiler read a file of the user's, whose edits no key would show.
bool reads_a_file(std::string_view flag) {
  constexpr std::array kPrefixes{"@", "-include", "--include=", "-imacros", "--pre-include", "-fplugin", "-specs"};
  return std::ranges::any_of(kPrefixes, [&](const char* prefix) { return flag.starts_with(prefix); });
}

/// The text with each comment that gives a line of the user's left blank. The other lines keep their numbers.
std::string without_locations(const std::string& source) {
  std::istringstream lines(source);
  std::string kept;
  for (std::string line; std::getline(lines, line); kept += '\n') {
    const size_t start = line.find_first_not_of(' ');
    const size_t colon = line.find_last_not_of("0123456789");
    const bool is_location =
        start != std::string::npos && line.compare(start, 3, "// ") == 0 && line[colon] == ':' && !line.ends_with(':');
    if (!is_location) kept += line;
  }
  return kept;
}

/// The steps of one compile, each taken only if the disk lacks its result.
class Steps {
 public:
  explicit Steps(bool uses_disk) {
    const std::string folder = uses_disk ? cache_folder() : "";
    if (folder.empty()) return;
    const int64_t limit = cache_limit();
    try {
      disk_.emplace(folder + "/kernels", limit);
    } catch (const Error& failure) {
      outcome.warning = failure.what();
    }
  }

  /// Reads `results`, or else has `make` set them.
  template <class Key, class Make, class... Results>
  void take(const Key& key_of_step, const Make& make, Results&... results) {
    const std::string key = disk_ ? encoded(kThisBuild, switches(), key_of_step()) : "";
    if (const std::optional<std::string> bytes = disk_ ? disk_->find(key) : std::nullopt) {
      std::tuple<Results...> found;
      Decoder decoder(*bytes);
      decoder.read(found);
      if (decoder.finished()) return void(std::tie(results...) = std::move(found));
    }
    make();
    outcome.hit = false;
    if (disk_) fresh_.emplace(fresh_.begin(), key, encoded(results...));
  }

  /// Follows the last step, so that a compile which fails leaves nothing.
  void keep() try {
    for (const auto& [key, bytes] : fresh_) disk_.value().put(key, bytes);
  } catch (const Error& failure) {
    outcome.warning = failure.what();
  }

  CacheOutcome outcome{.hit = true};

 private:
  std::optional<DiskMap> disk_;
  std::vector<std::pair<std::string, std::string>> fresh_;
};

Compiled compile_once(const Program& program, const Target& target, const Variant& variant, const Backend& backend,
                      const std::vector<std::string>& flags) {
  Compiled compiled{.lowered = {.target = target_for(program, target)}};
  Artifact& artifact = compiled.lowered.artifact;
  Report& report = compiled.lowered.report;
  Steps steps(std::ranges::none_of(flags, reads_a_file));
  steps.take([&] { return encoded(variant, key_of(target), key_of(program), backend.line_directives); },
             [&] { compiled.lowered = lower(program, target, variant, {}, backend.line_directives); }, artifact,
             report);
  if (backend.compile) {
    const auto key = [&] {
      return encoded(backend.compiler, flags, artifact.target, without_locations(artifact.source), artifact.binary,
                     report.launches);
    };
    steps.take(
        key, [&] { compiled.binary = backend.compile(artifact, report); }, compiled.binary, report.compiler_log,
        report.launches);
  }
  steps.keep();
  compiled.cache = steps.outcome;
  return compiled;
}

}  // namespace

Compiled compile_cached(const Program& program, const Target& target, const Variant& variant, const Backend& backend,
                        const std::vector<std::string>& flags) {
  return with_most_blocks(program,
                          [&](const Program& one) { return compile_once(one, target, variant, backend, flags); });
}

std::string cache_folder() {
  if (!is_enabled) return "";
  if (std::string chosen = environment("TEGULA_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string caches = environment("XDG_CACHE_HOME"); caches.starts_with('/')) return caches + "/tegula";
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/tegula";
}

int64_t cache_limit() {
  const std::string given = environment("TEGULA_CACHE_BYTES", "1073741824");
  int64_t bytes = 0;
  const auto [end, failure] = std::from_chars(given.data(), given.data() + given.size(), bytes);
  if (failure != std::errc() || *end != '\0' || bytes < 0) {
    throw Error({}, "TEGULA_CACHE_BYTES must be a number of bytes, but is `{}`", given);
  }
  return bytes;
}

void enable_cache(bool enabled) { is_enabled = enabled; }

}  // namespace tegula
