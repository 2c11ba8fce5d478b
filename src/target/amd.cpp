// AMD's matrix instructions, in their 16 x 16 forms. The lane layouts are from AMD's matrix instruction calculator.
//
// The records describe an instruction that is given B first, which transposes its result. Lane l then holds runs of row
// l % 16 of the sums, which it can store as vectors, reduce with few shuffles, or pass on as the next product's A.
#include "target/amd.h"

#include <algorithm>

#include "support/error.h"

namespace tegula {
namespace {

using enum DType;
using AmdTypes = std::vector<MatrixUnit::Types>;
using AmdUnits = std::vector<MatrixUnit>;

constexpr int kSide = 16;

AmdTypes any_two_of(DType first, DType second) {
  return {{first, first, Float32}, {first, second, Float32}, {second, first, Float32}, {second, second, Float32}};
}

const AmdTypes kNarrowFloats{{Float16, Float16, Float32}, {BFloat16, BFloat16, Float32}};
const AmdTypes kOcpFloat8 = any_two_of(Float8E4M3, Float8E5M2);
const AmdTypes kFnuzFloat8 = any_two_of(Float8E4M3Fnuz, Float8E5M2Fnuz);
const AmdTypes kSignedBytes{{Int8, Int8, Int32}};
const AmdTypes kAnyBytes{{Int8, Int8, Int32}, {UInt8, UInt8, Int32}};
const AmdTypes kFloats{{Float32, Float32, Float32}};

/// Each set of 16 lanes takes its turn to hold `run` neighbours along `along`, out of `length`.
MatrixUnit::Lanes in_runs(int along, int length, int run, int threads) {
  const int sets = threads / kSide;
  return {.thread = {{kSide, 1 - along, 1}, {sets, along, run}},
          .slot = {{run, along, 1}, {length / (sets * run), along, sets * run}}};
}

/// `count` of a unit side by side, on interleaved columns. A lane then holds neighbours along N, which one load can
/// bring from a tile whose rows run along N.
MatrixUnit interleaved(MatrixUnit unit, int count) {
  unit.widest_n = unit.n *= count;
  for (MatrixUnit::Lanes* lanes : {&unit.b.registers.value(), &unit.c}) {
    for (Digits* digits : {&lanes->thread, &lanes->slot}) {
      for (Digit& digit : *digits) digit.stride *= digit.axis == kColumn ? count : 1;
    }
    lanes->slot.insert(lanes->slot.begin(), {count, kColumn, 1});
  }
  return unit;
}

/// How a generation's instructions hold their elements.
struct Wave {
  const char* name;
  int threads;
  int sum_run;
  bool repeats_operands = false;  ///< Every set of 16 lanes holds the whole of A and B.

  /// Adds the unit that is `parts` instructions of this depth. A product does not care in which order the lanes hold K,
  /// if A and B agree. So there is a form with the longest runs, for wide loads, and one with the runs of the sums.
  void add(AmdUnits& units, int depth, int parts, const AmdTypes& types) const {
    const int k = depth * parts;
    const int sums = types.front().c == Float64 ? 1 : sum_run;
    const int longest = std::min<int>(k * kSide / threads, kVectorBytes / bytes_of(types.front().a));
    const auto operand = [&](int along, int run) {
      MatrixUnit::Lanes lanes = in_runs(along, k, run, repeats_operands ? kSide : threads);
      if (repeats_operands) lanes.thread.push_back({threads / kSide});
      return MatrixUnit::Operand{lanes};
    };
    const auto form = [&](int run) {
      return MatrixUnit{.family = MatrixUnit::Family::Wave,
                        .name = name,
                        .m = kSide,
                        .n = kSide,
                        .k = k,
                        .widest_n = kSide,
                        .threads = threads,
                        .types = types,
                        .a = operand(kColumn, run),
                        .b = operand(kRow, run),
                        .c = in_runs(kColumn, kSide, sums, threads),
                        .cuts_float32 = types == kFloats && depth == 8,
                        .parts = parts};
    };
    AmdUnits forms{form(longest)};
    if (repeats_operands) {
      // The two sets of lanes join their halves of A as the instruction is issued.
      forms.emplace_back(form(longest)).a.registers = in_runs(kColumn, k, sums, threads);
    } else if (sums < longest) {
      forms.push_back(form(sums));
    }
    units.insert(units.end(), forms.begin(), forms.end());
    if (types != kNarrowFloats) return;
    for (const MatrixUnit& narrow : forms) units.insert(units.end(), {interleaved(narrow, 4), interleaved(narrow, 2)});
  }
};

// A float8 type that the device does not multiply takes the float16 instruction, for which the prelude widens it.

AmdUnits cdna_units(bool is_fourth) {
  const Wave mfma{.name = "mfma", .threads = 64, .sum_run = 4};
  const AmdTypes& native = is_fourth ? kOcpFloat8 : kFnuzFloat8;
  const int twice = is_fourth ? 2 : 1;
  AmdUnits units;
  mfma.add(units, 16 * twice, 2 / twice, kNarrowFloats);
  mfma.add(units, 16, 1, kNarrowFloats);
  if (is_fourth) mfma.add(units, 128, 1, native);
  mfma.add(units, 32, 2, native);
  mfma.add(units, 32, 1, native);
  mfma.add(units, 16 * twice, 4 / twice, is_fourth ? kFnuzFloat8 : kOcpFloat8);
  for (const AmdTypes& types : {kOcpFloat8, kFnuzFloat8}) mfma.add(units, 16, 1, types);
  mfma.add(units, 32 * twice, 2 / twice, kSignedBytes);
  mfma.add(units, 32, 1, kSignedBytes);
  for (const int parts : is_fourth ? std::vector<int>() : std::vector{2, 1}) mfma.add(units, 8, parts, kFloats);
  for (const int parts : {4, 1}) mfma.add(units, 4, parts, kFloats);
  for (const int parts : {2, 1}) mfma.add(units, 4, parts, {{Float64, Float64, Float64}});
  return units;
}

AmdUnits rdna_units(bool is_fourth) {
  const Wave wmma{.name = "wmma", .threads = 32, .sum_run = is_fourth ? 8 : 1, .repeats_operands = !is_fourth};
  AmdUnits units;
  wmma.add(units, 16, 1, kNarrowFloats);
  for (const AmdTypes& bytes : {kOcpFloat8, kFnuzFloat8, kAnyBytes}) {
    if (is_fourth) wmma.add(units, 16, 2, bytes);
    wmma.add(units, 16, 1, bytes);
  }
  return units;
}

/// Lanes, in fours, in the order in which they are served.
std::vector<int> lanes_from(std::initializer_list<int> fours) {
  std::vector<int> lanes;
  for (const int first : fours) lanes.insert(lanes.end(), {first, first + 1, first + 2, first + 3});
  return lanes;
}

struct AmdDevice {
  std::string_view architecture;
  int processors;  ///< Compute units; on RDNA, the pairs of them that share a block.
  int shared_kibibytes, processor_kibibytes;
  int processor_registers, max_registers;
  int product_bytes_per_cycle;
  int cache_mebibytes;
  Target::Banks banks;
  AmdUnits units;
};

const std::vector<AmdDevice>& amd_devices() {
  static const std::vector<int> kInEights = lanes_from({0, 20, 4, 16, 8, 28, 12, 24});
  static const std::vector<int> kInSixteens = lanes_from({0, 12, 20, 24, 4, 8, 16, 28});
  static const std::vector<AmdDevice> kDevices{
      {"gfx942", 304, 64, 64, 131072, 512, 2048, 32, {32, kInEights}, cdna_units(false)},
      {"gfx950", 256, 160, 160, 131072, 512, 4096, 32, {64, kInSixteens}, cdna_units(true)},
      {"gfx1100", 48, 64, 128, 196608, 256, 1024, 6, {32, kInEights}, rdna_units(false)},
      {"gfx1201", 32, 64, 128, 196608, 256, 2048, 8, {32}, rdna_units(true)},
  };
  return kDevices;
}

}  // namespace

Target amd_target(std::string_view name) {
  for (const AmdDevice& device : amd_devices()) {
    if (name != text("hip:{}", device.architecture)) continue;
    Target target{.name = std::string(name),
                  .architecture = std::string(device.architecture),
                  .dialect = Target::Dialect::Hip,
                  .processors = device.processors,
                  .warp_size = device.units.front().threads,
                  .shared_bytes = int64_t{device.shared_kibibytes} << 10,
                  .processor_shared_bytes = int64_t{device.processor_kibibytes} << 10,
                  .processor_registers = device.processor_registers,
                  .max_registers = device.max_registers,
                  .named_barriers = 1};
    target.copies = {CopyInstruction::Vector};
    target.banks = device.banks;
    target.rates.product_bytes_per_cycle = device.product_bytes_per_cycle;
    target.rates.resident_blocks = device.processors;
    target.rates.cache_bytes = int64_t{device.cache_mebibytes} << 20;
    for (const MatrixUnit& unit : device.units) target.units.push_back(&unit);
    return target;
  }
  throw UnsupportedError({}, "the target `{}` is not supported", name)
      .hint("AMD's targets are hip:gfx942, hip:gfx950, hip:gfx1100 and hip:gfx1201; on another GPU, use vulkan");
}

}  // namespace tegula
