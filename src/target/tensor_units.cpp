// From the PTX ISA, "tcgen05.mma".
#include "target/tensor_units.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace tegula {
namespace {

/// Each kind is 32 bytes deep. A transposed tf32 tile needs a swizzle that no other instruction has.
MatrixUnit tcgen05(const std::vector<MatrixUnit::Types>& types) {
  const int bytes = bytes_of(types.front().a);
  const MatrixUnit::Operand shared{.shared_k_major = true, .shared_mn_major = bytes < 4};
  return {
      .family = MatrixUnit::Family::Tcgen05,
      .name = "tcgen05",
      .m = 64,
      .n = 16,
      .k = 32 / bytes,
      .widest_n = 256,
      .threads = 128,
      .asynchronous = true,
      .types = types,
      .a = shared,
      .b = shared,
      .c = {.thread = {{4, kColumn, 2}, {8, kRow, 1}, {4, kRow, 16}},
            .slot = {{2, kColumn, 1}, {2, kRow, 8}, {2, kColumn, 8}}},
      .cuts_float32 = types.front().a == DType::Float32,
      .in_tensor_memory = true,
  };
}

}  // namespace

Target with_tcgen05(Target target) {
  using enum DType;
  static const std::array kFloatUnits{tcgen05({{Float16, Float16, Float32}, {BFloat16, BFloat16, Float32}}),
                                      tcgen05({{Float32, Float32, Float32}}),
                                      tcgen05({{Float8E4M3, Float8E4M3, Float32},
                                               {Float8E4M3, Float8E5M2, Float32},
                                               {Float8E5M2, Float8E4M3, Float32},
                                               {Float8E5M2, Float8E5M2, Float32}})};
  static const MatrixUnit kIntegerUnit = tcgen05({{Int8, Int8, Int32}, {UInt8, UInt8, Int32}});
  constexpr std::array<std::string_view, 3> kArchitectures{"sm_100a", "sm_103a", "sm_110a"};
  if (std::ranges::count(kArchitectures, target.architecture) == 0) {
    throw UnsupportedError({}, "{} has no tensor memory, which +tcgen05 needs", target.architecture)
        .hint("use cuda:sm_100a+tcgen05, cuda:sm_103a+tcgen05 or cuda:sm_110a+tcgen05");
  }
  std::vector<const MatrixUnit*> units;
  for (const MatrixUnit& unit : kFloatUnits) units.push_back(&unit);
  if (target.architecture != "sm_103a") units.push_back(&kIntegerUnit);
  target.units.insert(target.units.begin(), units.begin(), units.end());
  target.name += "+tcgen05";
  target.tensor_columns = 512;
  target.rates.product_bytes_per_cycle *= 2;
  return target;
}

}  // namespace tegula
