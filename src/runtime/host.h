#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/binding.h"
#include "runtime/module.h"

namespace tegula {

/// The usual flags, which are for this machine's processor, and then the user's.
std::vector<std::string> task_flags(const std::vector<std::string>& extra);
/// Compiles a `cpu` artifact with the `task_flags` of `flags`.
///
/// Each launch is `extern "C" const char* entry(const uint64_t* words, int64_t first, int64_t last, void* scratch)`. It
/// runs the blocks from `first` up to `last`, and returns null or the message of a failed assertion. The scratch memory
/// has Launch::shared_bytes, aligned to 128. Exported kernels rely on all this, so it can never change.
std::string compile_tasks(const Artifact& artifact, const std::vector<std::string>& flags);
/// A module that runs the blocks of that library on the pool.
std::unique_ptr<Module> load_tasks(const Artifact& artifact, std::string_view library);

/// Allocates the workspaces in the host's memory, and runs a module that takes the host's addresses.
void run_on_host(Module& module, const Artifact& artifact, Binding binding);

}  // namespace tegula
