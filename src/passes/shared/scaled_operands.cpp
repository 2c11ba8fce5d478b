#include "passes/shared/scaled_operands.h"

#include "analysis/packed.h"
#include "ir/loops.h"

namespace tegula {

static Expr unsigned_word(int64_t value) { return integer(value, DType::UInt32); }

static Expr code_mask(const Gemm::Scales& scales, int64_t codes) {
  const int64_t each = scales.type == DType::Float8E8M0 ? 0xffffffff : 0x7f7f7f7f;
  return unsigned_word(each >> 8 * (kRegisterBytes - codes));
}

/// A UInt32 whose lowest byte is the code for element `k` of a line. Any later codes of its element lie above.
static Expr codes_from(const Gemm::Scales& scales, const Expr& line, const Expr& k) {
  constexpr int64_t kInterleavedRows = 32;
  const Region& codes = scales.codes;
  const int64_t rows = codes.extents.end()[-2];
  const int64_t columns = codes.extents.back();
  const int64_t in_element = bytes_of(codes.buffer->type);
  const Expr index = cast(DType::Int32, (scales.start + k) / scales.run % (columns * in_element));
  Element element = codes.at(line, index / in_element);
  if (scales.interleaved) {
    const Expr position =
        index / in_element * rows + line % kInterleavedRows * (rows / kInterleavedRows) + line / kInterleavedRows;
    element = codes.at(position / columns, position % columns);
  }
  const Expr bits = in_element == 1 ? reinterpret(DType::UInt8, load(element)) : load(element);
  return binary(Op::ShiftRight, cast(DType::UInt32, bits), cast(DType::UInt32, index % in_element * 8));
}

Expr scale_code(const Gemm::Scales& scales, const Expr& line, const Expr& k) {
  return binary(Op::BitAnd, codes_from(scales, line, k), code_mask(scales, 1));
}

Expr scale_at(const Gemm::Scales& scales, const Expr& line, const Expr& k) {
  return cast(DType::Float32, reinterpret(scales.type, cast(DType::UInt8, scale_code(scales, line, k))));
}

/// The factors of a line for the instruction that starts at `k`.
static Expr scale_word(const Gemm::Scales& scales, const MatrixUnit& unit, const Expr& line, const Expr& k,
                       const Facts& facts) {
  const int64_t run = unit.scaling.value().run;
  const int64_t count = unit.k / run;
  if (scales.run == run && bytes_of(scales.codes.buffer->type) % count == 0 && facts.divisible(scales.start, unit.k)) {
    // The unit ignores the bytes that it has no use for.
    return binary(Op::BitAnd, codes_from(scales, line, k), code_mask(scales, kRegisterBytes));
  }
  Expr word = unsigned_word(0);
  for (int64_t index = 0; index < count; ++index) {
    const Expr code = scale_code(scales, line, k + index * run);
    word = binary(Op::BitOr, word, binary(Op::ShiftLeft, code, unsigned_word(8 * index)));
  }
  return word;
}

/// Slots run along K, then along M or N.
static Layout scale_layout(const Gemm& gemm, Role role, int first_thread) {
  const MatrixUnit& unit = *gemm.unit;
  const OperandView view(gemm, role);
  const bool left = role == Role::A;
  const int64_t share = view.outer / view.groups;
  const int64_t lines = left ? unit.m : unit.n;
  const int64_t steps = gemm.k() / unit.k;
  Digits thread = (left ? unit.scaling.value().a : unit.scaling.value().b).thread;
  thread.push_back(left ? Digit{gemm.groups_m, kRow, share} : Digit{gemm.groups_m});
  thread.push_back(left ? Digit{gemm.groups_n} : Digit{gemm.groups_n, kRow, share});
  return {{view.outer, steps}, thread, {{steps, kColumn, 1}, {share / lines, kRow, lines}}, first_thread};
}

Stmt fetch_scales(Gemm& gemm, const Site& site, const SourceLocation& where) {
  Stmts loops;
  for (const Role role : {Role::A, Role::B}) {
    Gemm::Scales& scales = gemm.scales[role == Role::A ? 0 : 1];
    const Layout layout = scale_layout(gemm, role, site.team.first);
    const Buffer words = changed(
        make_buffer(scales.codes.buffer->name + "_operand", DType::UInt32, Scope::Fragment, layout.shape(), where),
        [&](BufferNode& node) { node.layout = layout; });
    const auto each = [&](const Exprs& at) {
      const Facts facts = site.facts.assuming(both(at[1] >= 0, at[1] < layout.shape()[1]));
      return assign({words, at}, facts.simplify(scale_word(scales, *gemm.unit, at[0], at[1] * gemm.unit->k, facts)),
                    where);
    };
    loops.push_back(parallel(layout.shape(), each, where));
    scales = {.codes = Region::whole(words), .type = scales.type};
  }
  return block(loops);
}

Stmt stage_along_k(Gemm& gemm, Role role, DType type, const SourceLocation& where) {
  const OperandView view(gemm, role);
  const Shape shape{view.outer, gemm.k()};
  const Buffer tile =
      changed(make_buffer(view.region.buffer->name + "_tile", carrier(type), Scope::Shared, shape, where),
              [&](BufferNode& node) {
                if (carrier(type) != type) node.narrowed = type;
              });
  const auto each = [&](const Exprs& at) { return assign({tile, at}, load(view.at(at[0], at[1])), where); };
  Stmt loop = parallel(shape, each, where);
  (role == Role::A ? gemm.a : gemm.b) = Region::whole(tile);
  (role == Role::A ? gemm.transpose_a : gemm.transpose_b) = role == Role::B;
  return loop;
}

}  // namespace tegula
