// The one lowering of a GEMM: each group of threads steps through K, and at each step through the instructions that
// tile its share of the accumulator.
#include "analysis/address.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/lower/lowering.h"
#include "passes/shared/gemm_layouts.h"
#include "passes/shared/opaque_tiles.h"

namespace tegula {
namespace {

constexpr int64_t kMostUnrolledSteps = 8;

/// How one operand reaches the unit.
class Feed {
 public:
  Feed(const Gemm& gemm, Role role, const Lowering& lowering)
      : gemm_(gemm), role_(role), view_(gemm, role), lowering_(lowering) {
    const Buffer& source = view_.region.buffer;
    if (gemm.unit->opaque) registers_ = operand_tiles(gemm, role);
    if (registers_ || reads_in_place(gemm, role)) return;
    registers_ = source;
    if (source->scope == Scope::Fragment) return;
    const Layout layout = operand_layout(gemm, role, gemm.unit->k, lowering.site.team.first);
    registers_ = make_buffer(source->name + "_operand", source->type, Scope::Local, {layout.slots()});
    fetched_ = changed(make_buffer(registers_->name, source->type, Scope::Fragment, layout.shape()),
                       [&](BufferNode& node) { node.layout = layout; });
  }

  /// Brings one step of K into registers, if the operand is not there and the unit does not read it in place.
  Stmt fetch(const Expr& step, const Expr& group, const Facts& facts, const SourceLocation& where) const {
    if (!is_fetched()) return {};
    if (registers_->tiles) return load_operand_tiles(gemm_, role_, registers_, group, step, where);
    const Layout& layout = fetched_->layout.value();
    const auto body = [&](const Exprs& at) {
      const Element from = view_.at(at[view_.k_major ? 0 : 1], step * depth() + at[view_.k_major ? 1 : 0]);
      return assign({fetched_, at}, load(from), where);
    };
    const Site site{facts, threads_of(layout)};
    std::vector<std::string> methods;
    const Stmt loads = lower_loop(
        parallel(layout.shape(), body, where).with(&Parallel::layout, layout),
        {lowering_.launch, lowering_.context, site, lowering_.liveness, lowering_.early_reads, lowering_.on_lane},
        methods);
    lowering_.context.report.copies.push_back(
        {where, view_.region.buffer->name + " -> matrix unit", methods.empty() ? "scalar" : join(methods)});
    return block({{Allocate{registers_}, where}, replace_buffers(loads, {{fetched_, registers_}})});
  }

  /// The operand of the instruction at this step of K, and at this position along M or N of this group's share.
  MatrixMultiply::Operand operand(const Expr& step, const Expr& group, const Expr& tile, int64_t tile_extent) const {
    const MatrixUnit& unit = *gemm_.unit;
    if (registers_) {
      const int64_t slots = unit.opaque ? 1 : span_of(operand_of(unit, role_).registers.value().slot);
      return {{registers_, {(is_fetched() ? tile : tile * (gemm_.k() / unit.k) + step) * slots}, true}};
    }
    const Element start = view_.at(group * (view_.outer / view_.groups) + tile * tile_extent, step * depth());
    return shared_operand(start, view_.k_major);
  }

  const Buffer& registers() const { return registers_; }
  bool is_fetched() const { return registers_ && registers_ != view_.region.buffer; }

 private:
  /// The operand's own extent along K in one instruction.
  int depth() const { return gemm_.unit->k / view_.spread; }

  const Gemm& gemm_;
  Role role_;
  OperandView view_;
  const Lowering& lowering_;
  Buffer registers_;
  Buffer fetched_;  ///< `registers_` as a fragment, for the loop that fills them.
};

Stmt unrolled(const char* name, int64_t extent, const std::function<Stmt(const Expr&)>& body) {
  return repeat(name, extent, body, For::kUnrollFully);
}

}  // namespace

MatrixMultiply::Operand shared_operand(const Element& start, bool k_major) {
  const int64_t swizzle = root(start.buffer)->placement.swizzle_bytes;
  return {.start = {start.buffer, {unswizzled_offset(start)}, true},
          .k_major = k_major,
          .leading_bytes = k_major ? Placement::kChunkBytes : tile_shape(root(start.buffer)).rows * swizzle,
          .stride_bytes = Placement::kSwizzleRows * swizzle};
}

Stmt clear_registers(const Buffer& registers, const SourceLocation& where) {
  const Expr zero = number(0, registers->type);
  if (registers->tiles) return fill_tiles(registers, zero, where);
  return unrolled("slot", registers->layout ? registers->layout->slots() : registers->shape[0]->integer,
                  [&](const Expr& slot) {
                    return assign({registers, {slot}, true}, zero, where);
                  });
}

Stmt lower_gemm(const Stmt& stmt, const Lowering& lowering) {
  const Gemm& gemm = *stmt.as<Gemm>();
  const MatrixUnit& unit = *gemm.unit;
  const SourceLocation& where = stmt.where();
  const Buffer& sums = gemm.c.buffer;
  const int width = instruction_width(gemm);
  const int64_t steps = gemm.k() / unit.k;
  const int64_t tiles_m = gemm.m() / gemm.groups_m / unit.m;
  const int64_t tiles_n = gemm.n() / gemm.groups_n / width;
  const int groups = gemm.groups_m * gemm.groups_n;
  const Expr group = lowering.site.facts.simplify(lowering.thread_from(lowering.site.team.first) / unit.threads);
  const Expr takes_part = groups * unit.threads == lowering.site.team.count ? boolean(true) : group < groups;
  const Feed left(gemm, Role::A, lowering);
  const Feed right(gemm, Role::B, lowering);

  const auto pattern_at = [&](const Expr& row, const Expr& step) -> std::optional<Element> {
    if (!gemm.pattern) return std::nullopt;
    return Element{gemm.pattern->buffer, {(row * steps + step) * 2}, true};
  };
  const auto scales_at = [&](const Expr& row, const Expr& column, const Expr& step) -> std::vector<Element> {
    if (gemm.scales.empty()) return {};
    return {{gemm.scales[0].codes.buffer, {row * steps + step}, true},
            {gemm.scales[1].codes.buffer, {column * steps + step}, true}};
  };
  const auto each_tile = [&](const std::function<Stmt(const Expr&, const Expr&)>& body) {
    return unrolled("row", tiles_m, [&](const Expr& row) {
      return unrolled("column", tiles_n, [&](const Expr& column) { return body(row, column); });
    });
  };
  const auto instruction = [&](const Expr& row, const Expr& column, const Expr& step) -> Stmt {
    return {MatrixMultiply{
                .unit = unit.opaque ? nullptr : &unit,
                .n = width,
                .a = left.operand(step, group % gemm.groups_m, row, unit.m),
                .b = right.operand(step, group / gemm.groups_m, column, width),
                .c = {sums, {(row * tiles_n + column) * (unit.opaque ? 1 : unit.m * width / unit.threads)}, true},
                .accumulate = unit.asynchronous ? either(negation(gemm.clear), step > 0) : boolean(true),
                .pattern = pattern_at(row, step),
                .scales = scales_at(row, column, step)},
            where};
  };
  const auto one_step = [&](const Expr& step) {
    const Facts facts = lowering.site.facts.assuming(takes_part).assuming(both(step >= 0, step < steps));
    const Stmt instructions =
        each_tile([&](const Expr& row, const Expr& column) { return instruction(row, column, step); });
    return block({left.fetch(step, group, facts, where), right.fetch(step, group, facts, where), instructions});
  };
  // K has no limit in global memory, and only a fragment's slots need the step to be a constant.
  const auto has = [&](Scope scope) { return gemm.a.buffer->scope == scope || gemm.b.buffer->scope == scope; };
  const bool is_long = has(Scope::Global) && !has(Scope::Fragment) && steps > kMostUnrolledSteps;
  // The first and last steps stand alone where `sink_products` could overlap the two.
  const Target& target = lowering.context.target;
  const bool peels =
      unit.opaque || (left.is_fetched() && right.is_fetched() && !is_long && target.has(CopyInstruction::Asynchronous));
  const auto inner_step = [&](const Expr& step) { return one_step(step + 1); };
  // Sums that the registers cannot hold are spilled, so each tile of them takes all its steps in one visit.
  const bool spills = unit.asynchronous && !left.is_fetched() &&
                      sums->layout.value().slots() * bytes_of(sums->type) / kRegisterBytes > target.max_registers;
  const auto all_steps = [&](const Expr& row, const Expr& column) {
    return unrolled("step", steps, [&](const Expr& step) { return instruction(row, column, step); });
  };
  const Stmt products =
      spills ? each_tile(all_steps)
      : peels && steps > 1
          ? block({duplicate(one_step(0)), steps > 2 ? duplicate(unrolled("step", steps - 2, inner_step)) : Stmt(),
                   one_step(steps - 1)})
          : repeat("step", steps, one_step, is_long ? 0 : For::kUnrollFully);

  if (unit.asynchronous) {
    std::vector<Buffer> registers{sums};
    if (gemm.pattern) registers.push_back(gemm.pattern->buffer);
    if (left.registers()) registers.push_back(left.registers());
    return when(takes_part, block({{Fence{Fence::Kind::Matrix, registers}, where}, products}));
  }
  return when(takes_part, block({when(gemm.clear, clear_registers(sums, where)), products}));
}

}  // namespace tegula
