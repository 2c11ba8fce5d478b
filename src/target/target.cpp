#include "target/target.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/error.h"
#include "target/amd.h"
#include "target/apple.h"
#include "target/opaque_units.h"
#include "target/tensor_units.h"
#include "target/units.h"

namespace tegula {
namespace {

constexpr int64_t kKibibyte = 1024;
constexpr int64_t kHostSharedBytes = 256 * kKibibyte * kKibibyte;

/// From "Technical Specifications per Compute Capability" in the CUDA programming guide.
void set_nvidia_limits(Target& target, int capability) {
  const auto set = [&](int64_t kibibytes, int threads, int blocks) {
    target.processor_shared_bytes = kibibytes * kKibibyte;
    target.max_processor_threads = threads;
    target.max_processor_blocks = blocks;
  };
  if (capability < 80) {
    set(64, 1024, 16);
  } else if (capability == 80 || capability == 87) {
    set(164, 2048, 32);
  } else if (capability >= 90 && capability < 120) {
    set(228, 2048, 32);
  } else {
    set(100, 1536, capability < 89 ? 16 : 24);
  }
  target.reserved_shared_bytes = capability < 80 ? 0 : kKibibyte;
  target.shared_bytes = target.processor_shared_bytes - target.reserved_shared_bytes;
}

/// Estimates for a T4 and an RTX 5090, where those are far from Hopper.
void set_nvidia_rates(Target& target, int capability) {
  if (capability >= 80 && capability < 120) return;
  const bool is_turing = capability < 80;
  target.rates.product_bytes_per_cycle = 1024;
  target.rates.memory_bytes_per_cycle = 5;
  target.rates.resident_blocks = target.processors = is_turing ? 40 : 170;
  if (!is_turing) return;
  target.rates.operations_per_cycle = 64;
  target.rates.cache_bytes = 4 * kKibibyte * kKibibyte;
}

Target nvidia(std::string_view name, int capability, bool is_specific) {
  using enum CopyInstruction;
  // The scaled products of consumer Blackwell exist only under the name with the letter.
  is_specific = is_specific || capability / 10 == 12;
  const bool hopper_only = is_specific && capability == 90;
  Target target{.name = std::string(name),
                .architecture = text("sm_{}{}", capability, is_specific ? "a" : ""),
                .dialect = Target::Dialect::Cuda};
  set_nvidia_limits(target, capability);
  set_nvidia_rates(target, capability);
  target.units = nvidia_units(capability, hopper_only);
  target.sparse_units = nvidia_sparse_units(capability, hopper_only);
  target.copies = {Vector, MatrixLoad, MatrixLoadTransposed};
  target.computes_pairs = true;
  if (capability >= 80) target.copies.insert(target.copies.begin() + 1, Asynchronous);
  if (capability >= 90) {
    target.copies.insert(target.copies.end(), {MatrixStore, MatrixStoreTransposed, Bulk});
    target.atomic_vector_bytes = 16;
    target.counts_bytes = true;
    target.has_clusters = target.overlaps_launches = true;
    target.register_group = is_specific ? 128 : 0;
  }
  if (capability / 10 == 12) target.scaled_units = nvidia_scaled_units();
  if (hopper_only) {
    target.rates.shares_loads = true;
    // Of ptxas 13.0.
    target.quirks = {
        .reuses_invariant_operands = true, .reuses_cleared_sums = true, .traps_spoil_sums = true, .hoists_waits = true};
  }
  return target;
}

}  // namespace

std::string_view name_of(CopyInstruction instruction) {
  static constexpr std::array kNames{"vector",   "cp.async",       "ldmatrix", "ldmatrix.trans",
                                     "stmatrix", "stmatrix.trans", "tma"};
  return kNames[static_cast<size_t>(instruction)];
}

bool Target::has(CopyInstruction instruction) const { return std::ranges::find(copies, instruction) != copies.end(); }

int Target::registers_on_entry(int64_t threads) const {
  // Warps are dealt out to the four quarters of a processor, each with its own registers.
  const auto share = static_cast<int>(processor_registers / round_up(threads, int64_t{4} * warp_size));
  return std::min(max_registers, share / kRegisterStep * kRegisterStep);
}

Target Target::named(std::string_view name) {
  if (name == "cpu")
    return {.name = "cpu",
            .blocks_are_tasks = true,
            .shared_bytes = kHostSharedBytes,
            .aligns_accesses = false,
            .checks_tiles = true};
  if (name == "metal" || name == "metal4") return apple_target(name == "metal4");

  if (name.starts_with("hip")) return amd_target(name);
  if (name.starts_with("vulkan")) return vulkan_target(name);
  if (name.starts_with("cuda") && name.ends_with("+tcgen05"))
    return with_tcgen05(named(name.substr(0, name.rfind('+'))));
  if (name.starts_with("cuda") && name.ends_with("+wmma")) return with_wmma(named(name.substr(0, name.find('+'))));

  constexpr std::string_view kPrefix = "cuda:sm_";
  if (name.starts_with(kPrefix)) {
    int capability = 0;
    const char* end = std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), capability).ptr;
    const std::string_view suffix = name.substr(end - name.data());
    if (capability > 0 && (suffix.empty() || suffix == "a")) {
      if (capability < kOldestCapability)
        throw UnsupportedError({}, "the target `{}` is too old: Tegula needs sm_{} or later", name, kOldestCapability);
      return nvidia(name, capability, !suffix.empty());
    }
  }
  throw Error({}, "unknown target `{}`", name)
      .hint("use auto, cpu, cuda, cuda:sm_80, cuda:sm_90a, hip, vulkan, metal or metal4");
}

int capability_of(std::string_view architecture) {
  int capability = 0;
  architecture.remove_prefix(architecture.find('_') + 1);
  std::from_chars(architecture.data(), architecture.data() + architecture.size(), capability);
  return capability;
}

Target stand_in(Target wanted, const Target& device) {
  const auto keep_common = [&](std::vector<const MatrixUnit*> Target::*list) {
    std::erase_if(wanted.*list, [&](const MatrixUnit* unit) {
      return std::ranges::none_of(device.*list, [&](const MatrixUnit* own) {
        return own->family == unit->family && own->types.front() == unit->types.front();
      });
    });
  };
  keep_common(&Target::units);
  keep_common(&Target::sparse_units);
  keep_common(&Target::scaled_units);
  std::erase_if(wanted.copies, [&](CopyInstruction instruction) { return !device.has(instruction); });
  for (bool Target::*ability : {&Target::counts_bytes, &Target::has_clusters, &Target::overlaps_launches})
    wanted.*ability = wanted.*ability && device.*ability;
  for (int Target::*limit : {&Target::register_group, &Target::atomic_vector_bytes, &Target::max_processor_threads})
    wanted.*limit = std::min(wanted.*limit, device.*limit);
  for (int64_t Target::*limit : {&Target::shared_bytes, &Target::processor_shared_bytes})
    wanted.*limit = std::min(wanted.*limit, device.*limit);
  wanted.name += "+standin";
  wanted.stands_in_for = std::min(capability_of(wanted.architecture), capability_of(device.architecture));
  wanted.architecture = device.architecture;
  return wanted;
}

Target Target::host_fibers() {
  return {.name = "cpu",
          .architecture = "sm_80",
          .dialect = Dialect::Cuda,
          .shared_bytes = kHostSharedBytes,
          .processor_shared_bytes = kHostSharedBytes,
          .counts_bytes = true,
          .copies = {CopyInstruction::Vector},
          .aligns_accesses = false,
          .checks_tiles = true,
          .has_clusters = true};
}

}  // namespace tegula
