// Lane layouts are from the PTX ISA, "Matrix Fragments for mma.m16n8k*" and "Register Fragment for wgmma".
#include "target/units.h"

#include <algorithm>
#include <array>

#include "support/text.h"

namespace tegula {
namespace {

using enum DType;
using Types = std::vector<MatrixUnit::Types>;

Digit row(int64_t extent, int64_t stride) { return {extent, 0, stride}; }
Digit column(int64_t extent, int64_t stride) { return {extent, 1, stride}; }

const Types kHalves{{Float16, Float16, Float32}, {BFloat16, BFloat16, Float32}, {Float16, Float16, Float16}};
const Types kFloat16s{{Float16, Float16, Float32}, {Float16, Float16, Float16}};
const Types kSingles{{Float32, Float32, Float32}};
const Types kDoubles{{Float64, Float64, Float64}};
const Types kFloat4s{{Float4E2M1, Float4E2M1, Float32}};
const Types kBytes{{Int8, Int8, Int32}, {UInt8, UInt8, Int32}};
const Types kFloat8s{{Float8E4M3, Float8E4M3, Float32},
                     {Float8E4M3, Float8E5M2, Float32},
                     {Float8E5M2, Float8E4M3, Float32},
                     {Float8E5M2, Float8E5M2, Float32}};

/// mma.sync.m16n8kK. A register packs elements that are neighbours along K, and four lanes' registers make a row.
MatrixUnit mma(int k, const Types& types) {
  const int64_t packed = 4 / bytes_of(types.front().a);
  const int64_t halves = k / (4 * packed);
  return {
      .family = MatrixUnit::Family::MmaSync,
      .name = "mma.sync",
      .m = 16,
      .n = 8,
      .k = k,
      .widest_n = 8,
      .threads = 32,
      .types = types,
      .a = {{{.thread = {column(4, packed), row(8, 1)},
              .slot = {column(packed, 1), row(2, 8), column(halves, 4 * packed)}}}},
      .b = {{{.thread = {row(4, packed), column(8, 1)}, .slot = {row(packed, 1), row(halves, 4 * packed)}}}},
      .c = {.thread = {column(4, 2), row(8, 1)}, .slot = {column(2, 1), row(2, 8)}},
      .cuts_float32 = types.front().a == Float32,
  };
}

/// mma.sync.m8n8kK, in which each lane holds one run of A and one of B.
MatrixUnit small_mma(int k, const Types& types) {
  const int64_t run = k / 4;
  return {
      .family = MatrixUnit::Family::MmaSync,
      .name = "mma.sync",
      .m = 8,
      .n = 8,
      .k = k,
      .widest_n = 8,
      .threads = 32,
      .types = types,
      .a = {{{.thread = {column(4, run), row(8, 1)}, .slot = run > 1 ? Digits{column(run, 1)} : Digits()}}},
      .b = {{{.thread = {row(4, run), column(8, 1)}, .slot = run > 1 ? Digits{row(run, 1)} : Digits()}}},
      .c = {.thread = {column(4, 2), row(8, 1)}, .slot = {column(2, 1)}},
  };
}

/// mma.sync with `.block_scale` and selectors of 0, over 32 bytes of K. PTX ISA, "Block Scaling".
MatrixUnit scaled(const Types& types, DType factors, int run) {
  MatrixUnit unit = mma(32, kFloat8s);
  unit.name = "mma.block_scale";
  unit.k = 256 / bits_of(types.front().a);
  unit.types = types;
  unit.scaling = {
      .type = factors, .run = run, .a = {.thread = {row(2, 8), {2}, row(8, 1)}}, .b = {.thread = {{4}, row(8, 1)}}};
  return unit;
}

/// wgmma.m64nNkK: four warps, each with 16 rows laid out as for mma.sync. Only 16-bit tiles can be read transposed.
MatrixUnit wgmma(int n, const Types& types) {
  const int bytes = bytes_of(types.front().a);
  MatrixUnit unit = mma(32 / bytes, types);
  unit.family = MatrixUnit::Family::Wgmma;
  unit.name = "wgmma";
  unit.m = 64;
  unit.n = n;
  unit.widest_n = 256;
  unit.threads = 128;
  unit.asynchronous = true;
  unit.b = {.shared_k_major = true, .shared_mn_major = bytes == 2};
  unit.a.shared_k_major = true;
  unit.a.shared_mn_major = bytes == 2;
  unit.a.registers->thread.push_back(row(4, 16));  // NOLINT(bugprone-unchecked-optional-access)
  unit.c.thread.push_back(row(4, 16));
  unit.c.slot.push_back(column(n / 8, 8));
  return unit;
}

/// The form of a unit that is twice as deep, for the same registers of `a`. PTX ISA, "Matrix fragments for
/// multiply-accumulate operation with sparse matrix A", with the sparsity selector 0.
MatrixUnit sparse(MatrixUnit unit) {
  unit.name = unit.family == MatrixUnit::Family::Wgmma ? "wgmma.sp" : "mma.sp";
  unit.k *= 2;
  if (unit.b.registers) unit.b = mma(unit.k, unit.types).b;
  MatrixUnit::Lanes& pattern = unit.pattern.emplace();
  if (bytes_of(unit.types.front().a) == 1) {
    pattern = {.thread = {row(2, 8), column(2, 2), row(8, 1)}, .slot = {column(2, 1)}};
  } else {
    pattern = {.thread = {column(2, 1), {2}, row(8, 1)}, .slot = {row(2, 8)}};
  }
  if (unit.m > 16) pattern.thread.push_back(row(unit.m / 16, 16));
  return unit;
}

}  // namespace

std::vector<const MatrixUnit*> nvidia_units(int capability, bool has_wgmma) {
  // Past 32 columns, the integer forms exist only for multiples of 16.
  static const std::vector<MatrixUnit> kGroupUnits{wgmma(8, kHalves), wgmma(8, kSingles), wgmma(8, kFloat8s),
                                                   wgmma(16, kBytes)};
  static const std::vector<MatrixUnit> kWarpUnits{mma(16, kHalves), mma(8, kHalves), mma(8, kSingles), mma(32, kBytes),
                                                  small_mma(4, kDoubles)};
  static const MatrixUnit kWarpFloat8 = mma(32, kFloat8s);
  static const std::vector<MatrixUnit> kTuringUnits{mma(8, kFloat16s), small_mma(16, kBytes)};

  std::vector<const MatrixUnit*> units;
  if (has_wgmma) {
    for (const MatrixUnit& unit : kGroupUnits) units.push_back(&unit);
  }
  for (const MatrixUnit& unit : capability < 80 ? kTuringUnits : kWarpUnits) units.push_back(&unit);
  if (capability >= 89) units.push_back(&kWarpFloat8);
  return units;
}

std::vector<const MatrixUnit*> nvidia_sparse_units(int capability, bool has_wgmma) {
  static const std::vector<MatrixUnit> kUnits{
      sparse(wgmma(8, kHalves)), sparse(wgmma(8, kSingles)), sparse(wgmma(8, kFloat8s)), sparse(wgmma(16, kBytes)),
      sparse(mma(16, kHalves)),  sparse(mma(8, kSingles)),   sparse(mma(32, kBytes)),    sparse(mma(32, kFloat8s))};
  if (capability < 80) return {};
  // Between these two, a float8 mma.sync is only emulated.
  const bool has_float8 = capability == 89 || capability >= 120;
  std::vector<const MatrixUnit*> units;
  for (const MatrixUnit& unit : kUnits) {
    if (unit.asynchronous ? has_wgmma : has_float8 || unit.types != kFloat8s) units.push_back(&unit);
  }
  return units;
}

std::vector<const MatrixUnit*> nvidia_scaled_units() {
  static const std::array kUnits{scaled(kFloat8s, Float8E8M0, 32), scaled(kFloat4s, Float8E8M0, 32),
                                 scaled(kFloat4s, Float8E4M3, 16)};
  return {&kUnits[0], &kUnits[1], &kUnits[2]};
}

const MatrixUnit* find_mma_sync(int k, const MatrixUnit::Types& types) {
  static const std::vector<MatrixUnit> kUnits{mma(16, kHalves),  mma(8, kHalves),       mma(8, kSingles),
                                              mma(4, kSingles),  mma(32, kBytes),       mma(16, kBytes),
                                              mma(32, kFloat8s), small_mma(4, kDoubles)};
  for (const MatrixUnit& unit : kUnits) {
    if (unit.k == k && std::ranges::count(unit.types, types) != 0) return &unit;
  }
  return nullptr;
}

}  // namespace tegula
