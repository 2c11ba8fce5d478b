#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/binding.h"
#include "runtime/device_block.h"
#include "runtime/module.h"

namespace tegula::cuda {

class Card;

/// A module that launches `cubin`, the artifact's compiled text. It is loaded on each device at its first call there,
/// and needs that device's context to be current.
std::unique_ptr<Module> load_cubin(const Artifact& artifact, std::string cubin);

/// Allocates the workspaces on `gpu` and runs such a module in `stream`. With tensors on the device this does not wait;
/// tensors on the host are copied there and back. Workspaces come from `allocator` if there is one.
void run_on_gpu(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments,
                Card& gpu, void* stream, const Allocator& allocator = {});

/// A copy of `bytes` at `source` (uninitialised, if that is null) in the device's memory.
std::unique_ptr<DeviceBlock> make_block(Card& gpu, size_t bytes, const void* source);

}  // namespace tegula::cuda
