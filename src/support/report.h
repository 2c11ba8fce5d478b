#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/error.h"

namespace tegula {

/// What the compiler chose for a kernel, and why.
struct Report {
  struct Entry {
    SourceLocation where;
    std::string subject;  ///< In the user's names: "c += a @ b", "A -> a", "scores".
    std::string choice;   ///< An instruction or method: "wgmma.m64n256k16", "tma", "through shared memory".
    std::string reason;   ///< Details, and why nothing better applied. May be empty.
    int64_t bytes = 0;    ///< The data moved each time that it runs, where that is its cost.
  };
  struct Resources {
    int threads = 0;
    int64_t shared_bytes = 0;
    int registers = 0;  ///< For each thread, as the device's compiler reports it; 0 if it has not run.
    int64_t spilled_bytes = 0;
  };

  std::vector<Entry> gemms;
  std::vector<Entry> copies;
  std::vector<Entry> conversions;  ///< Fragments that change threads.
  std::vector<Entry> schedule;     ///< Rings, teams and the tile loop.
  std::vector<Resources> launches;
  std::string compiler_log;  ///< What the device's compiler printed.

  std::vector<Entry> call;  ///< How the call that this code is for differs from the usual one.
  /// Each load and store of a tensor that threads make: its width, and how well a warp's lanes coalesce.
  std::vector<Entry> accesses;
  /// What would have been faster, and why it did not apply. `bytes` is what a block moves without it.
  std::vector<Entry> skipped;
};

}  // namespace tegula
