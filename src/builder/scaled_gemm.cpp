#include "builder/scaled_gemm.h"

#include "builder/scalars.h"
#include "builder/threads.h"
#include "builder/tiles.h"

namespace tegula::builder {
namespace {

void check_scaled_operand(const Region& operand, const SourceLocation& where) {
  const Buffer& buffer = operand.buffer;
  const DType type = declared_type(buffer);
  if (type != DType::Float4E2M1 && type != DType::Float8E4M3 && type != DType::Float8E5M2) {
    throw Error(where, "T.gemm_blockscaled multiplies float8_e4m3fn, float8_e5m2 and float4_e2m1fn, but `{}` is {}",
                buffer->name, name_of(type));
  }
  if (buffer->scope == Scope::Global) {
    throw Error(where, "T.gemm_blockscaled cannot take the tensor `{}` as an operand", buffer->name)
        .hint("copy a tile of it to shared memory first");
  }
}

/// Integers hold bare codes. Those are NVFP4's if they go with runs of 16 float4, and else the MX formats'.
DType factor_type(const Buffer& codes, const Gemm& gemm, int64_t run, const SourceLocation& where) {
  constexpr int64_t kNvfp4Run = 16;
  const DType type = declared_type(codes);
  if (type == DType::Float8E8M0 || type == DType::Float8E4M3) return type;
  if (!is_integer(type) || bits_of(type) < 8 || bits_of(type) > 32) {
    throw Error(where, "the scales `{}` must be float8_e8m0fnu, float8_e4m3fn or integers of 8, 16 or 32 bits, not {}",
                codes->name, name_of(type))
        .hint("apply wider scales to the result of a T.gemm");
  }
  const bool are_float4 = bits_of(declared_type(gemm.a.buffer)) < 8 && bits_of(declared_type(gemm.b.buffer)) < 8;
  return are_float4 && run == kNvfp4Run ? DType::Float8E4M3 : DType::Float8E8M0;
}

Gemm::Scales checked_scales(Builder& builder, const GivenScales& given, const Gemm& gemm, int64_t lines,
                            const Expr& start, bool interleaved) {
  constexpr int64_t kInterleavedRows = 32;
  const SourceLocation& where = builder.where;
  const std::string& name = given.codes.name();
  if (given.run < 1 || given.run > INT32_MAX)
    throw Error(where, "each scale in `{}` must cover a positive int32 number of elements, not {}", name, given.run);
  const Region codes = matrix_of(builder, given.codes, "T.gemm_blockscaled");
  const DType type = factor_type(codes.buffer, gemm, given.run, where);
  const int64_t rows = codes.extents.end()[-2];
  const int64_t covered = codes.extents.back() * bytes_of(codes.buffer->type) * given.run;
  if (rows != lines || covered < gemm.k()) {
    throw Error(where, "the scales `{}` cover ({}, {}) elements, but their operand has ({}, {})", name, rows, covered,
                lines, gemm.k())
        .hint(text("each byte of them scales {} elements along K, of a row of A or a column of B", given.run));
  }
  if (interleaved && rows % kInterleavedRows != 0)
    throw Error(where, "this sf_layout needs a multiple of {} rows, but `{}` has {}", kInterleavedRows, name, rows);
  return {codes, type, given.run, start, interleaved};
}

}  // namespace

void scaled_gemm(Builder& builder, const Operand& a, const Operand& b, const Operand& c, Gemm options,
                 const GivenScales& of_a, const GivenScales& of_b, const Expr& start, bool interleaved) {
  const SourceLocation& where = builder.where;
  Gemm gemm = with_matrices(builder, a, b, c, std::move(options), "T.gemm_blockscaled");
  check_scaled_operand(gemm.a, where);
  check_scaled_operand(gemm.b, where);
  if (gemm.c.buffer->type != DType::Float32) {
    throw Error(where, "T.gemm_blockscaled sums in float32, but `{}` is {}", c.name(),
                name_of(declared_type(gemm.c.buffer)));
  }
  check_shapes(gemm, where);
  if (gemm.k() == 0) throw Error(where, "T.gemm_blockscaled sums over no elements of `{}`", a.name());
  if (!is_integer(start->type)) throw Error(where, "k_start must be an integer, not {}", name_of(start->type));
  const Expr first = agreed(builder, builder.snapshot("k_start", start), "k_start", where);
  gemm.scales = {checked_scales(builder, of_a, gemm, gemm.m(), first, interleaved),
                 checked_scales(builder, of_b, gemm, gemm.n(), first, interleaved)};
  builder.emit({gemm, where});
}

}  // namespace tegula::builder
