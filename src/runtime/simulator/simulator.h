#pragma once

#include <memory>

#include "runtime/module.h"

namespace tegula {

/// Runs an artifact's CUDA or MSL text on the host, with a fiber for each thread. All addresses in a Call are the
/// host's.
///
/// With `check_faults`, races, accesses out of range, reads of unwritten memory, misaligned accesses and
/// deadlocks throw an Error, and blocks run one group at a time, so that every run is the same. Without it, blocks run
/// in parallel and only deadlocks and failed assertions are reported.
std::unique_ptr<Module> load_simulated(const Artifact& artifact, bool check_faults);

/// The same in two steps, with the bytes of a library for the host between them. `unwritten` lists the parameters
/// that each call allocates and leaves with any contents.
std::string compile_simulated(const Artifact& artifact, bool check_faults);
std::unique_ptr<Module> load_simulated(const Artifact& artifact, bool check_faults, std::string_view library,
                                       const std::vector<size_t>& unwritten = {});

}  // namespace tegula
