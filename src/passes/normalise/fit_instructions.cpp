// Runs the user's own mma.sync, ldmatrix and stmatrix. Their operands lie in each thread's arrays as PTX lays them out,
// so a target that lacks one has the lanes trade them through shared memory:
//
//   mma(c, a, b)   =>   put a and b in the warp's tiles; meet; add up each own sum from the tiles; meet
//
// It runs before `fit_warps`, which makes those meetings work on a device with narrower warps.
#include <algorithm>

#include "analysis/ownership.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/gemm_layouts.h"
#include "target/units.h"

namespace tegula {
namespace {

Element later_slot(const Element& first, const Expr& slot) { return {first.buffer, {first.indices[0] + slot}, true}; }

Stmt each_slot(int64_t slots, const std::function<Stmt(const Expr&)>& body) {
  return repeat("slot", slots, body, For::kUnrollFully);
}

class InstructionFitter {
 public:
  InstructionFitter(const Launch& launch, const Context& context)
      : launch_(launch), context_(context), warp_(launch.thread / kLanes), lane_(launch.thread % kLanes) {}

  Stmt fit(const Stmt& stmt, const Site& site) {
    const auto* product = stmt.as<MatrixMultiply>();
    const auto* move = stmt.as<Move>();
    if (move == nullptr && (product == nullptr || product->k == 0)) return stmt;
    if (!site.team.are_whole(kLanes)) {
      throw Error(stmt.where(), "a matrix instruction needs whole warps, but threads {} to {} run this one",
                  site.team.first, site.team.first + site.team.count - 1);
    }
    if (product != nullptr) return fit_product(*product, stmt.where());
    return context_.target.has(move->instruction) ? stmt : move_by_lanes(*move, stmt.where());
  }

 private:
  /// A matrix in shared memory for each warp. `use` tells apart those that are needed at once.
  Buffer warp_matrices(const std::string& use, DType type, int64_t rows, int64_t columns, const SourceLocation& where) {
    Buffer& made = matrices_[text("{} {} {} {}", use, name_of(type), rows, columns)];
    if (made) return made;
    const Shape shape{ceil_divide(launch_.threads, kLanes), rows, columns};
    return made = changed(make_buffer(use, type, Scope::Shared, shape, where),
                          [](BufferNode& node) { node.self_ordered = true; });
  }

  Stmt fit_product(MatrixMultiply product, const SourceLocation& where) {
    const MatrixUnit::Types types{product.a.start.buffer->type, product.b.start.buffer->type, product.c.buffer->type};
    const MatrixUnit& unit = *(product.unit = find_mma_sync(product.k, types));
    // A target that has one depth of a shape has the shallower ones, and makes a deeper one of several.
    int depth = 0;
    for (const MatrixUnit* own : context_.target.units) {
      if (own->family == unit.family && own->m == unit.m && accepts(*own, types))
        depth = std::max(depth, std::min(own->k, unit.k));
    }
    const bool is_native = depth > 0;
    const Report::Entry entry{
        where,
        text("{} += {} @ {}", product.c.buffer->name, product.a.start.buffer->name, product.b.start.buffer->name),
        is_native ? text("{}.m{}n{}k{}", unit.name, unit.m, unit.n, depth) : "fma",
        is_native ? "by hand" : "by hand; the target has no such mma.sync"};
    if (listed_.insert(where.full() + entry.subject).second) context_.report.gemms.push_back(entry);
    if (!is_native) return multiply_by_lanes(product, where);
    return each_slot(unit.k / depth, [&](const Expr& step) {
      MatrixMultiply part = product;
      part.unit = find_mma_sync(part.k = depth, types);
      part.a.start = later_slot(product.a.start, step * (unit.m * depth / kLanes));
      part.b.start = later_slot(product.b.start, step * (unit.n * depth / kLanes));
      return Stmt(std::move(part), where);
    });
  }

  Stmt multiply_by_lanes(const MatrixMultiply& product, const SourceLocation& where) {
    const MatrixUnit& unit = *product.unit;
    const auto spread = [&](const Element& first, const MatrixUnit::Lanes& lanes, const Buffer& matrices) {
      const Shape shape = constant_shape(matrices);
      const Layout layout({shape[1], shape[2]}, lanes.thread, lanes.slot);
      return each_slot(layout.slots(), [&](const Expr& slot) {
        const Exprs at = held_by(layout, lane_, slot).coordinates;
        return assign({matrices, {warp_, at[0], at[1]}}, load(later_slot(first, slot)), where);
      });
    };
    const DType narrow = product.c.buffer->type;
    const DType type = narrow == DType::Float16 ? DType::Float32 : narrow;
    const Buffer left = warp_matrices("left_operands", type, unit.m, unit.k, where);
    const Buffer right = warp_matrices("right_operands", type, unit.k, unit.n, where);
    const Layout sums({unit.m, unit.n}, unit.c.thread, unit.c.slot);
    const Stmt add_up = each_slot(sums.slots(), [&](const Expr& slot) {
      const Exprs at = held_by(sums, lane_, slot).coordinates;
      const Element own = later_slot(product.c, slot);
      const Element sum{make_buffer("sum", type, Scope::Local, {1}, where), {0}};
      const auto add = [&](const Expr& k) {
        return assign(sum, load(sum) + load({left, {warp_, at[0], k}}) * load({right, {warp_, k, at[1]}}), where);
      };
      return block({{Allocate{sum.buffer}, where},
                    assign(sum, load(own), where),
                    repeat("k", unit.k, add),
                    assign(own, load(sum), where)});
    });
    const Stmt meet(Barrier{Barrier::Span::Warp}, where);
    return block({spread(product.a.start, unit.a.registers.value(), left),
                  spread(product.b.start, unit.b.registers.value(), right), meet, add_up, meet});
  }

  /// Lane l names row l of the 8 x 8 matrices of 16-bit cells, and holds two cells of each.
  Stmt move_by_lanes(const Move& move, const SourceLocation& where) {
    const bool stores = move.to.buffer->scope == Scope::Shared;
    const bool transposed = move.instruction == CopyInstruction::MatrixLoadTransposed ||
                            move.instruction == CopyInstruction::MatrixStoreTransposed;
    const Element& row = stores ? move.to : move.from;
    const int bytes = bytes_of(row.buffer->type);
    const int64_t in_register = kRegisterBytes / bytes;
    const Buffer rows = warp_matrices("matrix_rows", row.buffer->type, kLanes, 4 * in_register, where);
    const auto copy = [&](const Element& nearer_memory, const Element& other) {
      return stores ? assign(nearer_memory, load(other), where) : assign(other, load(nearer_memory), where);
    };
    const Shape shape = constant_shape(row.buffer);
    const auto in_row = [&](const Expr& column) {
      return copy({row.buffer, unravel(row_major(row.indices, shape) + column, shape)}, {rows, {warp_, lane_, column}});
    };
    const Stmt own_row = when(lane_ < 8 * move.count / in_register, repeat("column", 4 * in_register, in_row));
    const Stmt registers = each_slot(move.count, [&](const Expr& slot) {
      const Expr byte = lane_ % 4 * kRegisterBytes + slot % in_register * bytes;
      const Expr line = slot / in_register * 8 + (transposed ? byte / 2 : lane_ / 4);
      const Expr column = (transposed ? lane_ / 4 * 2 + byte % 2 : byte) / bytes;
      return copy({rows, {warp_, line, column}}, later_slot(stores ? move.from : move.to, slot));
    });
    const Stmt meet(Barrier{Barrier::Span::Warp}, where);
    return stores ? block({registers, meet, own_row, meet}) : block({own_row, meet, registers, meet});
  }

  const Launch& launch_;
  const Context& context_;
  Expr warp_, lane_;
  std::map<std::string, Buffer> matrices_;
  std::set<std::string> listed_;
};

}  // namespace

Launch fit_instructions(Launch launch, const Context& context) {
  if (!contains<MatrixMultiply, Move>(launch.body)) return launch;
  InstructionFitter fitter(launch, context);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) { return fitter.fit(stmt, site); });
  return launch;
}

}  // namespace tegula
