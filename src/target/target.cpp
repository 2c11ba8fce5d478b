#include "target/target.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/error.h"
#include "target/apple.h"
#include "target/opaque_units.h"
#include "target/units.h"

namespace tegula {
namespace {

constexpr int64_t kKibibyte = 1024;
constexpr int64_t kHostSharedBytes = 256 * kKibibyte * kKibibyte;

/// From "Technical Specifications per Compute Capability" in the CUDA programming guide.
int64_t shared_kibibytes(int capability) {
  if (capability == 80 || capability == 87) return 164;
  return capability >= 90 && capability < 120 ? 228 : 100;
}

Target nvidia(std::string_view name, std::string_view architecture, int capability) {
  using enum CopyInstruction;
  const bool hopper_only = architecture == "sm_90a";
  Target target{.name = std::string(name), .architecture = std::string(architecture), .dialect = Target::Dialect::Cuda};
  target.processor_shared_bytes = shared_kibibytes(capability) * kKibibyte;
  target.reserved_shared_bytes = kKibibyte;
  target.shared_bytes = target.processor_shared_bytes - target.reserved_shared_bytes;
  target.max_processor_threads = shared_kibibytes(capability) == 100 ? 1536 : 2048;
  target.units = nvidia_units(capability, hopper_only);
  target.sparse_units = nvidia_sparse_units(capability, hopper_only);
  target.copies = {Vector, Asynchronous, MatrixLoad, MatrixLoadTransposed};
  target.computes_pairs = true;
  if (capability >= 90) {
    target.copies.insert(target.copies.end(), {MatrixStore, MatrixStoreTransposed, Bulk});
    target.atomic_vector_bytes = 16;
    target.counts_bytes = true;
    target.has_clusters = target.overlaps_launches = true;
  }
  if (hopper_only) {
    target.register_group = 128;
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

  if (name.starts_with("vulkan")) return vulkan_target(name);
  if (name.starts_with("cuda") && name.ends_with("+wmma")) return with_wmma(named(name.substr(0, name.find('+'))));

  constexpr std::string_view kPrefix = "cuda:sm_";
  if (name.starts_with(kPrefix)) {
    int capability = 0;
    const char* end = std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), capability).ptr;
    const std::string_view suffix = name.substr(end - name.data());
    if (capability > 0 && (suffix.empty() || suffix == "a")) {
      if (capability < 80) throw UnsupportedError({}, "the target `{}` is too old: Tegula needs sm_80 or later", name);
      return nvidia(name, name.substr(name.find(':') + 1), capability);
    }
  }
  throw Error({}, "unknown target `{}`", name)
      .hint("use auto, cpu, cuda, cuda:sm_80, cuda:sm_90a, vulkan, metal or metal4");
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
