// The Apple GPU. Metal is opened when it is first needed, so one build serves every machine.
#pragma once

#include <memory>
#include <string>

#include "runtime/module.h"

namespace tegula::metal {

/// Whether this machine has an M1 or later.
bool present();

// These throw UnsupportedError if it has not.

std::string device_name();
/// Why the system or the chip cannot run Metal 4's matmul2d as the M5 does; empty if it says that it can.
std::string tensors_obstacle();
/// Compiles an artifact's MSL, with safe mathematics. A Call has the host's addresses: each run copies the tensors to
/// the GPU's buffers, waits, and copies back those that it wrote.
std::unique_ptr<Module> load(const Artifact& artifact);

}  // namespace tegula::metal
