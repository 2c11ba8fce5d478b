// Pipelines, and the calls that run them.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "runtime/binding.h"
#include "runtime/module.h"

namespace tegula::vulkan {

/// Has the driver compile the artifact, and returns the pipeline cache that makes the next time quick.
std::string compile_pipelines(const Artifact& artifact);
/// A module whose `run` adds its launches to the batch that is the call's stream. Throws UnsupportedError if the device
/// lacks a feature that the code needs.
std::unique_ptr<Module> load_pipelines(const Artifact& artifact, const std::string& pipeline_cache);

/// Allocates the workspaces, runs such a module and waits. Tensors on the host are copied to the device and back.
void run_on_gpu(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments);

}  // namespace tegula::vulkan
