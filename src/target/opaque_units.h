// The targets whose matrix units keep their layouts to themselves.
#pragma once

#include "target/target.h"

namespace tegula {

/// One row of a driver's table of cooperative matrices.
struct MatrixShape {
  MatrixUnit::Family family;
  int m, n, k;
  MatrixUnit::Types types;
};

/// What a Vulkan device reports. The defaults are the device that `lower` assumes.
struct VulkanLimits {
  int subgroup_size = 32;
  int max_threads = 1024;
  int64_t shared_bytes = 49152;
  Target::Shaders shaders;
  std::vector<MatrixShape> shapes = default_shapes();

  static std::vector<MatrixShape> default_shapes();
};

/// The bytes that the address of an opaque unit's tile of `type` must be a multiple of. Vulkan asks for the lesser of
/// 16 bytes and a tile's `line`: the elements of its row, or of its column if it is column-major.
int tile_alignment(const MatrixUnit& unit, DType type, int line);

/// `name` is "vulkan", perhaps with +khr, +nv or +fma. Throws UnsupportedError if the device lacks the forced family.
Target vulkan_target(std::string_view name, const VulkanLimits& device = {});
/// A CUDA target whose only unit is WMMA.
Target with_wmma(Target target);

}  // namespace tegula
