#include "driver/cache.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <optional>

#include "driver/disk_map.h"
#include "driver/encoding.h"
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

std::optional<Compiled> find_in(const DiskMap& disk, const std::string& key) {
  const std::optional<std::string> bytes = disk.find(key);
  if (!bytes) return std::nullopt;
  Compiled compiled{.cache = {.hit = true}};
  auto kept = std::tie(compiled.lowered.artifact, compiled.lowered.report, compiled.binary);
  Decoder decoder(*bytes);
  decoder.read(kept);
  if (!decoder.finished()) return std::nullopt;
  return compiled;
}

}  // namespace

Compiled compile_cached(const Program& program, const Target& target, const Variant& variant, const Backend& backend,
                        const std::vector<std::string>& flags) {
  Compiled compiled;
  std::optional<DiskMap> disk;
  std::string key;
  if (const std::string folder = cache_folder(); !folder.empty() && std::ranges::none_of(flags, reads_a_file)) {
    key = encoded(kThisBuild, switches(), backend.compiler, flags, variant, key_of(target), key_of(program));
    try {
      disk.emplace(folder + "/kernels", cache_limit());
    } catch (const Error& failure) {
      compiled.cache.warning = failure.what();
    }
  }
  if (std::optional<Compiled> found = disk ? find_in(*disk, key) : std::nullopt) {
    found->lowered.target = target_for(program, target);
    return *std::move(found);
  }

  compiled.lowered = lower(program, target, variant);
  auto& [lowered_for, artifact, report] = compiled.lowered;
  if (backend.compile) compiled.binary = backend.compile(artifact, report);
  try {
    if (disk) disk->put(key, encoded(artifact, report, compiled.binary));
  } catch (const Error& failure) {
    compiled.cache.warning = failure.what();
  }
  return compiled;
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
