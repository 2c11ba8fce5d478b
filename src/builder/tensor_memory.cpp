#include "builder/tensor_memory.h"

#include "builder/scalars.h"
#include "builder/threads.h"
#include "builder/tiles.h"
#include "ir/loops.h"
#include "support/integers.h"

namespace tegula::builder {
namespace {

/// One instruction of a pair, or with scales, has all of a block's lanes and at most this many columns.
constexpr int64_t kTensorLanes = 128;
constexpr int64_t kWidestProduct = 256;
/// The depth of a scaled instruction, and the lines whose scales share a column.
constexpr int64_t kScaleBlock = 32;

void require_tensor_memory(const Operand& operand, std::string_view operation, const SourceLocation& where) {
  if (operand.buffer->asks_for_tensor_memory) return;
  throw Error(where, "{} needs `{}` to be a T.alloc_tmem", operation, operand.name());
}

/// A matrix of tensor memory that has room for the scales of `lines` rows or columns.
Region scale_cells(Builder& builder, const Operand& operand, int64_t lines, std::string_view operation) {
  require_tensor_memory(operand, operation, builder.where);
  Region cells = matrix_of(builder, operand, operation);
  const int64_t columns = ceil_divide(lines, kTensorLanes) * (kTensorLanes / kScaleBlock);
  if (bits_of(cells.buffer->type) != 32 || !cells.buffer->shape.end()[-2].is(kTensorLanes) ||
      cells.extents.end()[-2] != kTensorLanes || cells.extents.back() < columns) {
    throw Error(builder.where, "`{}` must have {} rows of at least {} 32-bit words, for the scales of {} lines",
                operand.name(), kTensorLanes, columns, lines);
  }
  const int64_t step = kTensorLanes / kScaleBlock;
  if (cells.buffer->shape.back()->integer % step != 0 || !builder.facts().divisible(cells.starts.back(), step))
    throw Error(builder.where, "the scales in `{}` must start at multiples of {} columns", operand.name(), step);
  return cells;
}

Gemm::Scales scales_in_cells(Builder& builder, const GivenScales& given, int64_t lines, const Expr& start) {
  if (given.run % kScaleBlock != 0 || !builder.facts().divisible(start, kScaleBlock)) {
    throw UnsupportedError(builder.where, "k_start and the granularity of `{}` must be multiples of {}",
                           given.codes.name(), kScaleBlock);
  }
  return {scale_cells(builder, given.codes, lines, "T.tcgen05_gemm_blockscaled"), DType::Float8E8M0, given.run, start};
}

/// Whole runs of 128 words along the last axis of a shared buffer, aligned to 16 bytes.
Region scale_words(Builder& builder, const Operand& operand, std::string_view operation) {
  builder.require_team(operation);
  Region words = region_of(builder, operand, operation);
  const Buffer& buffer = words.buffer;
  if (buffer->scope != Scope::Shared || root(buffer)->order || bits_of(buffer->type) != 32 ||
      volume(words.extents) != words.extents.back() || words.extents.back() % kTensorLanes != 0 ||
      !builder.facts().divisible(row_major(words.starts, constant_shape(buffer)), 4)) {
    throw Error(builder.where,
                "{} takes a row of shared memory that is runs of {} aligned 32-bit words, but `{}` is not", operation,
                kTensorLanes, operand.name());
  }
  return words;
}

}  // namespace

Buffer allocate_in_tensor_memory(Builder& builder, const std::string& name, DType type, const Exprs& shape) {
  Buffer buffer = changed(allocate(builder, name, type, Scope::Shared, shape),
                          [](BufferNode& node) { node.asks_for_tensor_memory = true; });
  builder.top().buffers.insert(buffer);
  return buffer;
}

void start_product(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
                   const std::vector<GivenScales>& scales, const Expr& start) {
  options.signalled = true;
  if (!options.paired && scales.empty()) return gemm(builder, a, b, c, std::move(options));
  const SourceLocation& where = builder.where;
  const char* operation = scales.empty() ? "T.tcgen05_gemm with use_2cta" : "T.tcgen05_gemm_blockscaled";
  require_tensor_memory(c, operation, where);
  Gemm product = with_matrices(builder, a, b, c, std::move(options), operation);
  if (product.m() != kTensorLanes || product.n() > kWidestProduct || product.n() % kScaleBlock != 0) {
    throw UnsupportedError(where, "{} sums {} rows by a multiple of {} columns up to {}, but `{}` is ({}, {})",
                           operation, kTensorLanes, kScaleBlock, kWidestProduct, c.name(), product.m(), product.n());
  }
  Gemm own_columns = product;
  own_columns.c.extents.back() /= product.paired ? 2 : 1;
  if (product.paired && product.b.extents.end()[product.transpose_b ? -2 : -1] != own_columns.n()) {
    throw Error(where, "with use_2cta, `{}` must have half the {} columns of `{}`", b.name(), product.n(), c.name());
  }
  check_shapes(own_columns, where);
  for (const GivenScales& given : scales) {
    const Operand& factor = product.scales.empty() ? a : b;
    if (!is_float(factor.buffer->type) || bits_of(declared_type(factor.buffer)) != 8) {
      throw UnsupportedError(where, "{} multiplies float8, but `{}` is {}", operation, factor.name(),
                             name_of(declared_type(factor.buffer)))
          .hint("use T.gemm_blockscaled");
    }
    const Expr first =
        agreed(builder, builder.snapshot("k_start", as_index(start, "k_start", where)), "k_start", where);
    product.scales.push_back(
        scales_in_cells(builder, given, product.scales.empty() ? product.m() : product.n(), first));
  }
  builder.emit({product, where});
}

void arrive_after_products(Builder& builder, const Operand& barrier, bool paired) {
  constexpr std::string_view kOperation = "T.tcgen05_mma_arrive";
  builder.require_team(kOperation);
  const Element element = barrier_at(builder, barrier, kOperation);
  builder.emit({Arrive{.barrier = element, .after_products = true, .paired = paired}, builder.where});
}

void interleave_scales(Builder& builder, const Operand& words) {
  const Region region = scale_words(builder, words, "T.tcgen05_sf_warp_transpose");
  const SourceLocation& where = builder.where;
  const int64_t columns = kTensorLanes / kScaleBlock;
  const Shape shape{region.extents.back() / kTensorLanes, kScaleBlock, columns};
  const Buffer held =
      allocate(builder, words.name() + "_words", region.buffer->type, Scope::Fragment, {shape.begin(), shape.end()});
  const auto take = [&](const Exprs& at) {
    return assign({held, at}, load(region.at({at[0] * kTensorLanes + at[2] * kScaleBlock + at[1]})), where);
  };
  const auto put = [&](const Exprs& at) { return assign(region.at({row_major(at, shape)}), load({held, at}), where); };
  builder.emit(parallel(shape, take, where));
  builder.emit(parallel(shape, put, where));
}

void spread_scales(Builder& builder, const Operand& words, const Operand& to, const Expr& column) {
  constexpr std::string_view kOperation = "T.tcgen05_cp_warpx4";
  const Region from = scale_words(builder, words, kOperation);
  const int64_t step = kTensorLanes / kScaleBlock;
  const int64_t first =
      builder.facts().simplify(as_index(column, "tmem_col_offset", builder.where)).constant().value_or(-1);
  if (first < 0 || first % step != 0)
    throw Error(builder.where, "tmem_col_offset must be a constant multiple of {}", step);
  const Region cells = scale_cells(builder, to, first * kScaleBlock + from.extents.back(), kOperation);
  for (int64_t run = 0; run < from.extents.back() / kTensorLanes; ++run)
    builder.emit({TensorSpread{from.at({run * kTensorLanes}), cells.at(0, first + run * step)}, builder.where});
}

}  // namespace tegula::builder
