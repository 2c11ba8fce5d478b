// Binds the block-scaled product.
#include "bindings/builder_types.h"
#include "bindings/parts.h"
#include "builder/scaled_gemm.h"

void tegula::bind_scaled_gemm(nb::module_& module) {
  using builder::Operand;
  module.def("scaled_gemm",
             [](builder::Builder& builder, const Operand& a, const Operand& b, const Operand& c,
                const Operand& a_scales, const Operand& b_scales, bool transpose_a, bool transpose_b, const Expr& clear,
                int policy, int64_t a_run, int64_t b_run, const Expr& start, bool interleaved) {
               const Gemm options{.transpose_a = transpose_a,
                                  .transpose_b = transpose_b,
                                  .clear = clear,
                                  .policy = static_cast<WarpPolicy>(policy)};
               scaled_gemm(builder, a, b, c, options, {a_scales, a_run}, {b_scales, b_run}, start, interleaved);
             });
}
