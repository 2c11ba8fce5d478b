// The kernel cache.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "driver/lower.h"

namespace tegula {

/// The step from an artifact to the binary that an engine loads.
struct Backend {
  /// Everything but the program, the target and the user's flags that `compile`'s result depends on: which compiler it
  /// runs, and how.
  std::string compiler;
  /// Gives the binary, and may set the report's `compiler_log` and `launches`. Null if the artifact is all that the
  /// engine needs.
  std::function<std::string(const Artifact&, Report&)> compile;
  /// Whether the binary records the user's lines, which the source must then give by directives.
  bool line_directives = false;
};

/// How the cache served one request.
struct CacheOutcome {
  bool hit = false;
  std::string warning;  ///< Why the result could not be kept, if that is so.
};

struct Compiled {
  Lowered lowered;
  std::string binary;
  CacheOutcome cache;
};

/// Lowers and compiles, unless this very build of Tegula has kept the result. The binary is kept by its source, so a
/// program whose lines have moved is only lowered again. `flags` are those that `backend` passes to its compiler.
/// Trouble with the cache's folder is never an error.
Compiled compile_cached(const Program& program, const Target& target, const Variant& variant, const Backend& backend,
                        const std::vector<std::string>& flags);

/// The folder for all that Tegula keeps: $TEGULA_CACHE_DIR, else `tegula` in $XDG_CACHE_HOME or ~/.cache. Empty if the
/// cache is off, or if there is no home.
std::string cache_folder();
/// The bytes that kernels may take there: $TEGULA_CACHE_BYTES, else 1 GiB.
int64_t cache_limit();
void enable_cache(bool enabled);

}  // namespace tegula
