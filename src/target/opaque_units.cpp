#include "target/opaque_units.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "support/error.h"

namespace tegula {
namespace {

using enum DType;
using Family = MatrixUnit::Family;

constexpr int kWidestAlignment = 16;

std::vector<MatrixShape> shapes_of(Family family, int byte_k) {
  std::vector<MatrixShape> shapes{{family, 16, 16, 16, {Float16, Float16, Float32}},
                                  {family, 16, 16, 16, {Float16, Float16, Float16}},
                                  {family, 16, 16, byte_k, {Int8, Int8, Int32}},
                                  {family, 16, 16, byte_k, {UInt8, UInt8, Int32}}};
  if (family != Family::CooperativeNv) shapes.push_back({family, 16, 16, 16, {BFloat16, BFloat16, Float32}});
  return shapes;
}

/// Units live for ever, since compiled programs point at them. `c` is not the device's layout, but the one that an
/// accumulator takes when it leaves the unit: each lane has a run of a row.
const MatrixUnit* unit_of(const MatrixShape& shape, int threads) {
  static std::mutex mutex;
  static auto& units = *new std::list<MatrixUnit>;
  const std::scoped_lock lock(mutex);
  for (const MatrixUnit& unit : units) {
    if (std::tie(unit.family, unit.m, unit.n, unit.k, unit.threads, unit.types.front()) ==
        std::tie(shape.family, shape.m, shape.n, shape.k, threads, shape.types)) {
      return &unit;
    }
  }
  const int own = shape.m * shape.n / threads;
  const int run = std::min(own, shape.n);
  const int lane_rows = threads * run / shape.n;
  return &units.emplace_back(MatrixUnit{
      .family = shape.family,
      .name = shape.family == Family::Wmma             ? "wmma"
              : shape.family == Family::CooperativeKhr ? "cooperative_matrix.khr"
                                                       : "cooperative_matrix.nv",
      .m = shape.m,
      .n = shape.n,
      .k = shape.k,
      .widest_n = shape.n,
      .threads = threads,
      .types = {shape.types},
      .c = {.thread = {{shape.n / run, 1, run}, {lane_rows, 0, 1}}, .slot = {{run, 1, 1}, {own / run, 0, lane_rows}}},
      .opaque = true,
  });
}

}  // namespace

int tile_alignment(const MatrixUnit& unit, DType type, int line) {
  if (unit.family == Family::Wmma) return std::min(2 * kWidestAlignment, unit.k * bytes_of(type));
  return std::min(kWidestAlignment, line * bytes_of(type));
}

std::vector<MatrixShape> VulkanLimits::default_shapes() {
  std::vector<MatrixShape> shapes = shapes_of(Family::CooperativeKhr, 32);
  std::ranges::copy(shapes_of(Family::CooperativeNv, 32), std::back_inserter(shapes));
  return shapes;
}

Target vulkan_target(std::string_view name, const VulkanLimits& device) {
  const std::string_view suffix = name.substr(std::string_view("vulkan").size());
  if (!suffix.empty() && suffix != "+khr" && suffix != "+nv" && suffix != "+fma") {
    throw Error({}, "unknown target `{}`", name).hint("use vulkan, vulkan+khr, vulkan+nv or vulkan+fma");
  }
  const auto offers = [&](Family family) {
    return std::ranges::count(device.shapes, family, &MatrixShape::family) > 0;
  };
  const bool khr = suffix == "+khr" || (suffix.empty() && offers(Family::CooperativeKhr));
  const Family family = khr ? Family::CooperativeKhr : Family::CooperativeNv;
  if (!offers(family) && (suffix == "+khr" || suffix == "+nv")) {
    throw UnsupportedError({}, "the target `{}` needs VK_{}_cooperative_matrix, which the device lacks", name,
                           khr ? "KHR" : "NV")
        .hint("target=\"vulkan\" uses what the device has");
  }

  Target target{.name = std::string(name),
                .architecture = "spirv1.6",
                .dialect = Target::Dialect::Spirv,
                .warp_size = device.subgroup_size,
                .max_threads = device.max_threads,
                .shared_bytes = device.shared_bytes,
                .processor_shared_bytes = device.shared_bytes,
                .named_barriers = 1,
                .copies = {CopyInstruction::Vector}};
  target.shaders = device.shaders;
  std::vector<MatrixShape> shapes = suffix == "+fma" ? std::vector<MatrixShape>() : device.shapes;
  std::ranges::stable_sort(shapes, std::greater(),
                           [](const MatrixShape& shape) { return shape.m * shape.n * shape.k; });
  for (const MatrixShape& shape : shapes) {
    const bool is_regular = is_power_of_two(shape.m) && is_power_of_two(shape.n) && is_power_of_two(shape.k) &&
                            shape.m * shape.n >= device.subgroup_size;
    if (shape.family == family && is_regular) target.units.push_back(unit_of(shape, device.subgroup_size));
  }
  return target;
}

Target with_wmma(Target target) {
  target.name += "+wmma";
  const std::vector<const MatrixUnit*> native = std::exchange(target.units, {});
  target.sparse_units.clear();
  target.scaled_units.clear();
  for (const MatrixShape& shape : shapes_of(Family::Wmma, 16)) {
    const auto has_types = [&](const MatrixUnit* unit) { return std::ranges::count(unit->types, shape.types) != 0; };
    if (std::ranges::any_of(native, has_types)) target.units.push_back(unit_of(shape, target.warp_size));
  }
  // The bulk engine cannot write the padded rows that this unit reads.
  std::erase(target.copies, CopyInstruction::Bulk);
  return target;
}

}  // namespace tegula
