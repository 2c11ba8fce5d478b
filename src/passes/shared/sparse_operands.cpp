#include "passes/shared/sparse_operands.h"

#include "ir/loops.h"
#include "passes/shared/gemm_layouts.h"

namespace tegula {

/// The piece numbered `index` of a row of the pattern, if that is cut into pieces of 2 or 16 bits. It is a UInt32.
static Expr pattern_piece(const Gemm& gemm, const Expr& row, const Expr& index, int bits) {
  const Region& pattern = gemm.pattern.value();
  const int width = bits_of(pattern.buffer->type);
  const auto word = [&](const Expr& column) {
    return cast(DType::UInt32, load(gemm.transpose_pattern ? pattern.at(column, row) : pattern.at(row, column)));
  };
  const auto lowest = [](const Expr& value, int count) {
    return binary(Op::BitAnd, value, integer((1 << count) - 1, DType::UInt32));
  };
  if (width < bits) {
    const Expr upper = binary(Op::ShiftLeft, lowest(word(2 * index + 1), width), integer(width, DType::UInt32));
    return binary(Op::BitOr, lowest(word(2 * index), width), upper);
  }
  const int in_word = width / bits;
  return lowest(binary(Op::ShiftRight, word(index / in_word), cast(DType::UInt32, index % in_word * bits)), bits);
}

Stmt expand_sparse_operand(Gemm& gemm, const SourceLocation& where) {
  const DType type = gemm.a.buffer->type;
  const int group = gemm.sparse_group();
  const Buffer dense = make_buffer(gemm.a.buffer->name + "_dense", type, Scope::Shared, {gemm.m(), gemm.k()}, where);
  const auto each = [&](const Exprs& at) {
    Expr value = number(0, type);
    for (int kept = group / 2 - 1; kept >= 0; --kept) {
      const Expr quarter = cast(DType::Int32, pattern_piece(gemm, at[0], at[1] / group * 2 + kept, 2));
      const Element own = OperandView(gemm, Role::A).at(at[0], at[1] / group * (group / 2) + kept);
      value = select(equal(quarter, at[1] % group * (4 / group)), load(own), value);
    }
    return assign({dense, at}, value, where);
  };
  Stmt loop = parallel({gemm.m(), gemm.k()}, each, where);
  gemm.a = Region::whole(dense);
  gemm.pattern.reset();
  gemm.transpose_a = gemm.transpose_pattern = false;
  return loop;
}

Stmt fetch_pattern(Gemm& gemm, int first_thread, const SourceLocation& where) {
  Region& pattern = gemm.pattern.value();
  // A fragment might never change, which `Quirks::reuses_invariant_operands` forbids.
  const Stmt shared = pattern.buffer->scope == Scope::Fragment ? stage(pattern, Scope::Shared, where) : Stmt();
  const Layout layout = pattern_layout(gemm, first_thread);
  const Buffer pieces =
      changed(make_buffer(pattern.buffer->name + "_operand", DType::UInt16, Scope::Fragment, layout.shape(), where),
              [&](BufferNode& node) { node.layout = layout; });
  const auto each = [&](const Exprs& at) { return assign({pieces, at}, pattern_piece(gemm, at[0], at[1], 16), where); };
  const Stmt loop = parallel(layout.shape(), each, where);
  pattern = Region::whole(pieces);
  gemm.transpose_pattern = false;
  return block({shared, loop});
}

}  // namespace tegula
