#include "passes/shared/tensor_tiles.h"

#include <algorithm>
#include <numeric>

#include "support/integers.h"

namespace tegula {
namespace {

constexpr int kCellBytes = 4;
constexpr int kQuarterLanes = 32;
/// Of a warp, in one instruction.
constexpr int kMovedRows = 16;

}  // namespace

int64_t tensor_step(DType type) { return int64_t{4} * std::max(2, kCellBytes / bytes_of(type)); }

int64_t tensor_columns(const Shape& shape, DType type) {
  constexpr int64_t kAlignment = 16;
  const int64_t band_bytes = volume(shape) / band_rows(shape.end()[-2]) * bytes_of(type);
  return round_up(band_bytes / kCellBytes, kAlignment);
}

BufferSet tensor_residents(const Stmt& body) {
  BufferSet residents = buffers_in(body);
  std::erase_if(residents, [](const Buffer& buffer) { return buffer->scope != Scope::Tensor; });
  walk(body, [&](const Stmt& stmt) {
    if (!is_tensor_gemm(stmt)) return;
    const Gemm& gemm = *stmt.as<Gemm>();
    residents.insert(gemm.c.buffer);
    if (gemm.a.buffer->scope == Scope::Fragment) residents.insert(gemm.a.buffer);
  });
  return residents;
}

int64_t tensor_columns(const Stmt& body) {
  int64_t columns = 0;
  for (const Buffer& buffer : tensor_residents(body)) columns += tensor_columns(buffer);
  return columns;
}

Element tensor_cell(const Element& element) {
  const Buffer& buffer = element.buffer;
  Shape rows = constant_shape(buffer);
  const int64_t columns = rows.back();
  rows.pop_back();
  const int band = band_rows(rows.back());
  const int packed = kCellBytes / bytes_of(buffer->type);
  const Expr row = cast(DType::Int32, row_major({element.indices.begin(), element.indices.end() - 1}, rows));
  const Expr lane = band == kTensorRows ? row % band / kMovedRows * kQuarterLanes + row % kMovedRows : row % band;
  const Expr column = row / band * (columns / packed) + cast(DType::Int32, element.indices.back()) / packed;
  return {buffer, {lane * (1 << 16) + column}, true};
}

Layout tensor_layout(const Shape& shape, DType type, int groups_m, int groups_n, int first_thread) {
  const int band = band_rows(shape[kRow]);
  const int64_t step = tensor_step(type);
  if (shape[kColumn] % (groups_n * step) != 0) groups_n = 1;
  const int64_t columns = shape[kColumn] / groups_n;
  Digits thread{{4, kColumn, step / 4}, {8, kRow, 1}, {4, kRow, band / 4}};
  Digits slot{{step / 4, kColumn, 1}, {2, kRow, 8}, {columns / step, kColumn, step}};

  // A tall band has two halves in each quarter of the lanes. They go to two groups if whole bands cannot.
  const int64_t bands = shape[kRow] / band;
  const bool shares_bands = bands % groups_m != 0;
  (shares_bands ? thread : slot).push_back({band / kTensorRows, kRow, kMovedRows});
  const int64_t owners = shares_bands ? groups_m / 2 : groups_m;
  slot.push_back({bands / owners, kRow, band});
  thread.insert(thread.end(), {{owners, kRow, shape[kRow] / owners}, {groups_n, kColumn, columns}});
  return {shape, thread, slot, first_thread};
}

Layout tensor_row_layout(const Shape& shape, DType type, int groups, int first_thread) {
  const int64_t bands = shape[kRow] / kTensorGroup;
  const int64_t groups_m = std::gcd(bands, groups);
  const int64_t groups_n = shape[kColumn] % (groups / groups_m * tensor_step(type)) == 0 ? groups / groups_m : 1;
  const int64_t columns = shape[kColumn] / groups_n;
  return {shape,
          {{kTensorGroup * groups_m, kRow, 1}, {groups_n, kColumn, columns}},
          {{columns, kColumn, 1}, {bands / groups_m, kRow, kTensorGroup * groups_m}},
          first_thread};
}

bool is_paired(const Stmt& stmt) {
  return stmt.is<Gemm>() ? stmt.as<Gemm>()->paired : stmt.is<Arrive>() && stmt.as<Arrive>()->paired;
}

bool needs_tensor_memory(const Stmt& stmt) {
  const auto* gemm = stmt.as<Gemm>();
  return is_paired(stmt) || stmt.is<TensorSpread>() || (gemm && gemm->signalled && !gemm->scales.empty());
}

}  // namespace tegula
