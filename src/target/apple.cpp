// Apple documents no lane layout. These are the ones that MLX relies on; the runtime checks matmul2d's on the device.
#include "target/apple.h"

namespace tegula {
namespace {

using enum DType;
using Lanes = MatrixUnit::Lanes;

MatrixUnit simdgroup() {
  const Lanes lanes{.thread = {{2, kColumn, 2}, {4, kRow, 1}, {2, kColumn, 4}, {2, kRow, 4}},
                    .slot = {{2, kColumn, 1}}};
  return {.family = MatrixUnit::Family::Simdgroup,
          .name = "simdgroup",
          .m = 8,
          .n = 8,
          .k = 8,
          .widest_n = 8,
          .threads = 32,
          .types = {{Float16, Float16, Float32}, {BFloat16, BFloat16, Float32}, {Float32, Float32, Float32}},
          .a = {lanes},
          .b = {lanes},
          .c = lanes};
}

/// A cooperative tensor of 16 rows, made of 16 x 16 parts in which a lane has runs of four along the stored rows.
Lanes tensor_lanes(int columns, bool transposed) {
  const int down = transposed ? kColumn : kRow;
  const int across = 1 - down;
  return {.thread = {{2, across, 4}, {4, down, 1}, {2, across, 8}, {2, down, 4}},
          .slot = {{4, across, 1}, {2, down, 8}, {columns / 16, kColumn, 16}}};
}

/// float32 is left out: in these layouts the unit would cut it to about 11 bits.
MatrixUnit matmul2d(bool transpose_left, bool transpose_right) {
  return {.family = MatrixUnit::Family::Matmul2d,
          .name = "matmul2d",
          .m = 16,
          .n = 32,
          .k = 16,
          .widest_n = 32,
          .threads = 32,
          .types = {{Float16, Float16, Float32}, {BFloat16, BFloat16, Float32}},
          .a = {tensor_lanes(16, transpose_left)},
          .b = {tensor_lanes(32, transpose_right)},
          .c = tensor_lanes(32, false),
          .prefers_global = true};
}

}  // namespace

Target apple_target(bool has_tensors) {
  static const std::vector<MatrixUnit> kUnits{matmul2d(false, false), matmul2d(false, true), matmul2d(true, false),
                                              matmul2d(true, true), simdgroup()};
  Target target{.name = has_tensors ? "metal4" : "metal", .dialect = Target::Dialect::Metal};
  target.shared_bytes = target.processor_shared_bytes = 32 << 10;
  target.named_barriers = 1;
  target.copies = {CopyInstruction::Vector};
  target.global_operands = true;
  for (const MatrixUnit& unit : kUnits) {
    if (has_tensors || unit.family == MatrixUnit::Family::Simdgroup) target.units.push_back(&unit);
  }
  return target;
}

bool is_transposed(const MatrixUnit::Operand& operand) { return operand.registers.value().slot.front().axis == kRow; }

}  // namespace tegula
