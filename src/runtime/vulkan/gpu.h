// The Vulkan runtime, as the rest of Tegula sees it. A process uses one device, opened at the first need.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/binding.h"
#include "runtime/device_block.h"
#include "runtime/module.h"
#include "target/opaque_units.h"

namespace tegula::vulkan {

struct Description {
  std::string name;
  std::string identity;  ///< Changes when compiled pipelines no longer fit: the device, the driver and its version.
  bool is_software = false;
  VulkanLimits limits;
};

/// Throws UnsupportedError, saying what is missing, if there is no loader or no device that will do.
const Description& description();
/// Whether there is a device that will do, and that is no software driver.
bool has_hardware();

/// Has the driver compile the artifact, and returns the pipeline cache that makes the next time quick.
std::string compile_pipelines(const Artifact& artifact);
/// A module whose `run` adds its launches to the batch that is the call's stream. Throws UnsupportedError if the device
/// lacks a feature that the code needs.
std::unique_ptr<Module> load_pipelines(const Artifact& artifact, const std::string& pipeline_cache);

/// Allocates the workspaces, runs such a module and waits. Tensors on the host are copied to the device and back.
void run_on_gpu(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments);
/// Runs what has been added to a call's stream so far, and waits for it.
void finish(void* stream);

/// A copy of `bytes` at `source` (uninitialised, if that is null) in the device's memory.
std::unique_ptr<DeviceBlock> make_block(size_t bytes, const void* source);

}  // namespace tegula::vulkan
