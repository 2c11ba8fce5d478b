// Lane layouts are from the PTX ISA, "Matrix Fragments for mma.m16n8k*" and "Register Fragment for wgmma".
#include "target/units.h"

#include <algorithm>

#include "support/text.h"

namespace tegula {
namespace {

using enum DType;
using Types = std::vector<MatrixUnit::Types>;

Digit row(int64_t extent, int64_t stride) { return {extent, 0, stride}; }
Digit column(int64_t extent, int64_t stride) { return {extent, 1, stride}; }

const Types kHalves{{Float16, Float16, Float32}, {BFloat16, BFloat16, Float32}, {Float16, Float16, Float16}};
const Types kSingles{{Float32, Float32, Float32}};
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

MatrixUnit mma_double() {
  return {
      .family = MatrixUnit::Family::MmaSync,
      .name = "mma.sync",
      .m = 8,
      .n = 8,
      .k = 4,
      .widest_n = 8,
      .threads = 32,
      .types = {{Float64, Float64, Float64}},
      .a = {{{.thread = {column(4, 1), row(8, 1)}}}},
      .b = {{{.thread = {row(4, 1), column(8, 1)}}}},
      .c = {.thread = {column(4, 2), row(8, 1)}, .slot = {column(2, 1)}},
  };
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
                                                  mma_double()};
  static const MatrixUnit kWarpFloat8 = mma(32, kFloat8s);

  std::vector<const MatrixUnit*> units;
  if (has_wgmma) {
    for (const MatrixUnit& unit : kGroupUnits) units.push_back(&unit);
  }
  for (const MatrixUnit& unit : kWarpUnits) units.push_back(&unit);
  if (capability >= 89) units.push_back(&kWarpFloat8);
  return units;
}

std::vector<const MatrixUnit*> nvidia_sparse_units(int capability, bool has_wgmma) {
  static const std::vector<MatrixUnit> kUnits{
      sparse(wgmma(8, kHalves)), sparse(wgmma(8, kSingles)), sparse(wgmma(8, kFloat8s)), sparse(wgmma(16, kBytes)),
      sparse(mma(16, kHalves)),  sparse(mma(8, kSingles)),   sparse(mma(32, kBytes)),    sparse(mma(32, kFloat8s))};
  // Between these two, a float8 mma.sync is only emulated.
  const bool has_float8 = capability == 89 || capability >= 120;
  std::vector<const MatrixUnit*> units;
  for (const MatrixUnit& unit : kUnits) {
    if (unit.asynchronous ? has_wgmma : has_float8 || unit.types != kFloat8s) units.push_back(&unit);
  }
  return units;
}

const MatrixUnit* find_mma_sync(int k, const MatrixUnit::Types& types) {
  static const std::vector<MatrixUnit> kUnits{mma(16, kHalves), mma(8, kHalves), mma(8, kSingles),  mma(4, kSingles),
                                              mma(32, kBytes),  mma(16, kBytes), mma(32, kFloat8s), mma_double()};
  for (const MatrixUnit& unit : kUnits) {
    if (unit.k == k && std::ranges::count(unit.types, types) != 0) return &unit;
  }
  return nullptr;
}

}  // namespace tegula
