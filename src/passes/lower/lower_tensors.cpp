// Products in tensor memory, which one thread issues for its team, and the copies between there and registers.
// Each carries the fences that order it with the barriers around it.
#include <algorithm>

#include "analysis/ownership.h"
#include "ir/loops.h"
#include "passes/lower/lowering.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

bool holds_whole_rows(const Layout& layout) { return layout.thread_digits().front().axis == kRow; }

/// The slots that one instruction moves: as many of the warp's columns as suit it, of one row or two for each thread.
int64_t slots_in_move(const Layout& layout, DType type) {
  constexpr int64_t kMostBytes = 128;
  const int64_t step = holds_whole_rows(layout) ? 1 : tensor_step(type);
  const auto steps = std::ranges::find_if(
      layout.slot_digits(), [&](const Digit& digit) { return digit.axis == kColumn && digit.stride == step; });
  int64_t slots = std::max<int64_t>(step / 2, 1);
  for (int64_t left = steps == layout.slot_digits().end() ? 1 : steps->extent;
       left % 2 == 0 && slots * bytes_of(type) < kMostBytes; left /= 2) {
    slots *= 2;
  }
  return slots;
}

/// Adds the scales of the instruction at this step of K, which has the whole of M and N.
void add_scales(MatrixMultiply& product, const Gemm& gemm, const Expr& step) {
  for (const Gemm::Scales& scales : gemm.scales) {
    product.scales.push_back(tensor_cell(scales.codes.at(0, 0)));
    product.scale_bytes.push_back(
        cast(DType::Int32, (scales.start + step * gemm.unit->k) / scales.run % kRegisterBytes));
  }
}

}  // namespace

Stmt by_issuing_thread(const Stmt& stmt, const Lowering& lowering) {
  const int first_warp = lowering.site.team.first / lowering.context.target.warp_size;
  return when(both(equal(lowering.launch.warp, first_warp), call(Function::Elect, {})), stmt);
}

Stmt lower_tensor_gemm(const Stmt& stmt, const Lowering& lowering) {
  const Gemm& gemm = *stmt.as<Gemm>();
  const int height = instruction_height(gemm);
  const int width = instruction_width(gemm);
  const auto operand = [&](Role role, const Expr& outer, const Expr& step) -> MatrixMultiply::Operand {
    const OperandView view(gemm, role);
    const Element start = view.at(outer, step * gemm.unit->k);
    if (start.buffer->scope == Scope::Tensor) return {tensor_cell(start)};
    return shared_operand(start, view.k_major);
  };
  const auto each = [](const char* name, int64_t extent, const std::function<Stmt(const Expr&)>& body) {
    return repeat(name, extent, body, For::kUnrollFully);
  };
  const Stmt products = each("row", gemm.m() / height, [&](const Expr& row) {
    return each("column", gemm.n() / width, [&](const Expr& column) {
      return each("step", gemm.k() / gemm.unit->k, [&](const Expr& step) -> Stmt {
        MatrixMultiply product{.unit = gemm.unit,
                               .n = width,
                               .a = operand(Role::A, row * height, step),
                               .b = operand(Role::B, column * width, step),
                               .c = tensor_cell(gemm.c.at(row * height, column * width)),
                               .accumulate = either(negation(gemm.clear), step > 0),
                               .m = gemm.paired ? 2 * height : height};
        add_scales(product, gemm, step);
        return {std::move(product), stmt.where()};
      });
    });
  });
  return by_issuing_thread(block({{Fence{Fence::Kind::AfterSync}, stmt.where()}, products}), lowering);
}

Stmt lower_tensor_spread(const Stmt& stmt, const Lowering& lowering) {
  const Stmt placed = stmt.with(&TensorSpread::to, tensor_cell(stmt.as<TensorSpread>()->to));
  return by_issuing_thread(block({{Fence{Fence::Kind::AfterSync}, stmt.where()}, placed}), lowering);
}

Stmt lower_tensor_copy(const Stmt& stmt, const Lowering& lowering) {
  using enum Fence::Kind;
  const TensorCopy& copy = *stmt.as<TensorCopy>();
  const SourceLocation& where = stmt.where();
  const Layout& layout = copy.fragment->layout.value();
  const int64_t count = slots_in_move(layout, copy.fragment->type);
  const Expr first_lane = lowering.launch.warp * lowering.context.target.warp_size - layout.first_thread();
  const auto move = [&](const Expr& piece) -> Stmt {
    const Exprs corner = held_by(layout, first_lane, piece * count).coordinates;
    return {TensorMove{.cells = tensor_cell(copy.tile.at(corner[kRow], corner[kColumn])),
                       .registers = {copy.fragment, {piece * count}, true},
                       .count = static_cast<int>(count),
                       .stores = copy.stores,
                       .by_rows = holds_whole_rows(layout)},
            where};
  };
  const std::string& tile = copy.tile.buffer->name;
  const std::string& fragment = copy.fragment->name;
  lowering.context.report.copies.push_back(
      {where, text("{} -> {}", copy.stores ? fragment : tile, copy.stores ? tile : fragment), "tensor memory", "",
       storage_bytes(copy.fragment)});
  return when(both(first_lane >= 0, first_lane < layout.threads()),
              block({{Fence{AfterSync}, where},
                     repeat("piece", layout.slots() / count, move, For::kUnrollFully),
                     {copy.stores ? Fence{TensorStores} : Fence{TensorLoads, {copy.fragment}}, where},
                     {Fence{BeforeSync}, where}}));
}

}  // namespace tegula
