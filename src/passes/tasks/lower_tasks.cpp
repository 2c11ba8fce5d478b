// Turns tile operations into loops for one host thread, shaped so that the host's compiler vectorises them.
//
// A block is a task and every tile is a row-major array. No layout takes part, which makes this path an independent
// check of the one for threads. Gemms stay, on operands that the emitter's vector kernel can take as they lie.
#include <algorithm>
#include <cmath>

#include "analysis/collisions.h"
#include "analysis/folds.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/shared/sparse_operands.h"
#include "passes/tasks/tasks.h"

namespace tegula {
namespace {

/// Partial results that a reduction keeps: several vectors' worth, which hides the latency of each step.
constexpr int64_t kMostPartials = 64;
/// The most of K that a gemm converts at once.
constexpr int64_t kStagedDepth = 256;

/// Narrow floats are summed in float32 and rounded once.
DType accumulator_type(DType type) { return is_float(type) && bits_of(type) < 32 ? DType::Float32 : type; }

Buffer flattened(const Buffer& buffer) { return flat_view(buffer, buffer->type, element_count(buffer)); }

int64_t volume_after(const Shape& shape, int axis) { return volume(Shape(shape.begin() + axis + 1, shape.end())); }

/// Binds the starts of the regions of `stmt` that read memory, so that the operation's own writes cannot move them.
Stmt snapshot_starts(const Stmt& stmt) {
  if (!stmt.is<Copy, BulkCopy, Fill, Gemm, Scan>()) return stmt;
  Stmts steps;
  const auto snapshot = [&](const Expr& value) -> Expr {
    if (!value->reads_memory) return value;
    const Var start("start", value->type);
    steps.emplace_back(Let{start, value}, stmt.where());
    return start;
  };
  const Stmt settled = map_fields(stmt, {.expr = snapshot});
  steps.push_back(settled);
  return block(steps);
}

/// Folds each row of `from` into a few vectors of partial results, then those into each other by halves.
Stmt lower_reduce(const Reduce& reduce, const Stmt& stmt) {
  const SourceLocation& where = stmt.where();
  const Shape shape = constant_shape(reduce.from);
  const int64_t results = volume_after(shape, reduce.axis);
  const int64_t row_length = shape[reduce.axis] * results;
  if (volume(shape) == 0) return {};
  int64_t width = results;
  while (2 * width <= std::min(kMostPartials, row_length)) width *= 2;

  const Buffer from = flattened(reduce.from);
  const Buffer to = flattened(reduce.to);
  const DType type = accumulator_type(to->type);
  const Buffer partials = make_buffer("partials", type, Scope::Local, {width}, where);
  const auto partial = [&](const Expr& lane) { return load({partials, {lane}}); };
  const auto fold = [&](int64_t lanes, const std::function<Expr(const Expr&)>& value) {
    const auto step = [&](const Exprs& at) {
      return assign({partials, at}, combine(reduce.combiner, partial(at[0]), value(at[0])), where);
    };
    return lanes == 0 ? Stmt() : parallel({lanes}, step, where);
  };

  return repeat("row", volume(shape) / row_length, [&](const Expr& row) {
    const auto fold_input = [&](const Expr& start, int64_t lanes) {
      return fold(lanes, [&](const Expr& lane) {
        const Expr value = cast(type, cast(to->type, load({from, {row * row_length + start + lane}})));
        return reduce.absolute ? call(Function::Abs, {value}) : value;
      });
    };
    Stmts steps{
        {Allocate{partials}, where},
        {Fill{Region::whole(partials), start_of(reduce, type)}, where},
        repeat("chunk", row_length / width, [&](const Expr& chunk) { return fold_input(chunk * width, width); }),
        fold_input(row_length / width * width, row_length % width)};
    for (int64_t half = width / 2; half >= results; half /= 2) {
      steps.push_back(fold(half, [&](const Expr& lane) { return partial(lane + half); }));
    }
    const auto result = [&](const Expr& lane) { return Element{to, {row * results + lane}}; };
    if (!reduce.clear) steps.push_back(fold(results, [&](const Expr& lane) { return cast(type, load(result(lane))); }));
    steps.push_back(parallel(
        {results}, [&](const Exprs& at) { return assign(result(at[0]), partial(at[0]), where); }, where));
    return block(steps);
  });
}

/// Walks along the axis with a running result for each position of the axes after it.
Stmt lower_scan(const Scan& scan, const Stmt& stmt) {
  const SourceLocation& where = stmt.where();
  const Shape shape = scan.to.squeezed();
  if (shape.empty()) return {Copy{.from = scan.from, .to = scan.to}, where};
  if (root(scan.from.buffer) == root(scan.to.buffer) &&
      (scan.from.buffer != scan.to.buffer || scan.from.extents != scan.to.extents ||
       !same(scan.from.starts, scan.to.starts))) {
    const Buffer& source = scan.from.buffer;
    const Region kept = Region::whole(make_buffer(source->name + "_copy", source->type, Scope::Fragment, shape, where));
    const Stmt apart = stmt.with(&Scan::from, kept);
    return block({{Copy{.from = scan.from, .to = kept}, where}, lower_scan(*apart.as<Scan>(), apart)});
  }
  const Shape outer(shape.begin(), shape.begin() + scan.axis);
  const Shape inner(shape.begin() + scan.axis + 1, shape.end());
  const DType type = accumulator_type(scan.to.buffer->type);
  const Buffer running = make_buffer("running", type, Scope::Local, {volume(inner)}, where);
  // A maximum skips NaN, so starting from that leaves the first element as it is, even if that is NaN.
  const Expr start = is_float(type) && scan.combiner == Combiner::Max ? real(NAN, type) : identity(scan.combiner, type);

  return repeat("row", volume(outer), [&](const Expr& row) {
    const auto advance = [&](const Expr& step) {
      const auto body = [&](const Exprs& rest) {
        Exprs at = unravel(row, outer);
        at.push_back(scan.reverse ? Expr(shape[scan.axis] - 1) - step : step);
        at.insert(at.end(), rest.begin(), rest.end());
        const Element total{running, {row_major(rest, inner)}};
        const Expr value = cast(type, cast(scan.to.buffer->type, load(scan.from.at(at))));
        return block({assign(total, combine(scan.combiner, load(total), value), where),
                      assign(scan.to.at(at), load(total), where)});
      };
      return parallel(inner, body, where);
    };
    return block({{Allocate{running}, where},
                  {Fill{Region::whole(running), start}, where},
                  repeat("step", shape[scan.axis], advance)});
  });
}

/// Leaves gemms whose operands are tiles of the accumulator's type, with `b` stored K by N and `c` apart from both.
class GemmStager {
 public:
  GemmStager(const Gemm& gemm, SourceLocation where)
      : gemm_(gemm), where_(std::move(where)), type_(accumulator_type(gemm.c.buffer->type)) {}

  Stmt lower() {
    const Buffer& owner = root(gemm_.c.buffer);
    if (is_ready(gemm_.c) && owner != root(gemm_.a.buffer) && owner != root(gemm_.b.buffer)) return multiply(gemm_.c);
    const Region sums = temporary(gemm_.c, {gemm_.m(), gemm_.n()});
    return block({when(negation(gemm_.clear), copy(gemm_.c, sums)), multiply(sums), copy(sums, gemm_.c)});
  }

  Report::Entry entry() const {
    return {.where = where_,
            .subject = text("{} += {} @ {}", gemm_.c.buffer->name, gemm_.a.buffer->name, gemm_.b.buffer->name),
            .choice = text("vector kernel in {}", name_of(type_)),
            .reason = staged_.empty() ? "" : text("works on a copy of {}", join(staged_, " and "))};
  }

 private:
  bool is_ready(const Region& region) const {
    return region.buffer->scope != Scope::Global && region.buffer->type == type_;
  }

  Stmt copy(const Region& from, const Region& to) const { return {Copy{.from = from, .to = to}, where_}; }

  Region temporary(const Region& original, const Shape& shape) {
    const std::string& name = original.buffer->name;
    if (std::ranges::find(staged_, name) == staged_.end()) staged_.push_back(name);
    return Region::whole(make_buffer(name + "_copy", type_, Scope::Fragment, shape, where_));
  }

  /// `depth` values of K of an operand, from `start`, where the kernel can read them.
  Region stage(Region region, bool k_is_last, const Expr& start, int64_t depth, Stmts& steps) {
    const int axis = k_is_last ? -1 : -2;
    region.starts.end()[axis] = region.starts.end()[axis] + start;
    region.extents.end()[axis] = depth;
    if (is_ready(region)) return region;
    Region staged = temporary(region, Shape(region.extents.end() - 2, region.extents.end()));
    steps.push_back(copy(region, staged));
    return staged;
  }

  Stmt multiply_piece(const Region& c, const Expr& start, int64_t depth) {
    Stmts steps;
    Gemm piece{.c = c, .transpose_a = gemm_.transpose_a, .clear = both(gemm_.clear, equal(start, 0))};
    piece.a = stage(gemm_.a, !gemm_.transpose_a, start, depth, steps);
    piece.b = stage(gemm_.b, gemm_.transpose_b, start, depth, steps);
    if (gemm_.transpose_b) {
      const Region turned = temporary(gemm_.b, {depth, gemm_.n()});
      const auto move = [&](const Exprs& at) {
        return assign(turned.at(at[0], at[1]), load(piece.b.at(at[1], at[0])), where_);
      };
      steps.push_back(parallel(turned.extents, move, where_));
      piece.b = turned;
    }
    steps.emplace_back(std::move(piece), where_);
    return block(steps);
  }

  Stmt multiply(const Region& c) {
    const int64_t depth = gemm_.k();
    if (depth <= kStagedDepth) return multiply_piece(c, 0, depth);
    const int64_t rest = depth % kStagedDepth;
    const auto whole_piece = [&](const Expr& piece) { return multiply_piece(c, piece * kStagedDepth, kStagedDepth); };
    return block({repeat("piece", depth / kStagedDepth, whole_piece),
                  rest == 0 ? Stmt() : multiply_piece(c, depth - rest, rest)});
  }

  const Gemm& gemm_;
  SourceLocation where_;
  DType type_;
  std::vector<std::string> staged_;
};

Stmt lower_parallel(const Parallel& loop, const SourceLocation& where) {
  const auto is_along_last_axis = [&](const auto& entry) { return entry.second.axes.contains(loop.axes.size() - 1); };
  const bool iterations_meet =
      contains<Update, Atomic>(loop.body) || std::ranges::any_of(collisions_in(loop), is_along_last_axis);
  For::Kind kind = iterations_meet ? For::Kind::Serial : For::Kind::Independent;
  Stmt nest = rewrite_each<Update>(loop.body, [](const Update& update, const Stmt& stmt) {
    return assign(update.to, combine(update.combiner, load(update.to), update.value), stmt.where());
  });
  for (size_t axis = loop.axes.size(); axis-- > 0;) {
    const Var& variable = loop.axes[axis];
    if (loop.extents[axis].is(1)) {
      nest = substitute(nest, {{variable, integer(0, variable->type)}});
    } else {
      nest = {For{.variable = variable, .extent = loop.extents[axis], .body = nest, .kind = kind}, where};
      kind = For::Kind::Serial;
    }
  }
  return nest;
}

Stmt lower_loop(const Stmt& stmt) {
  // One thread does the work in order, so there is nothing to wait for and no partial result to fold.
  if (stmt.is<Barrier, Combine, Commit, Wait, Fence>()) return {};
  if (stmt.is<Copy, BulkCopy, Fill>()) return lower_loop(as_parallel(stmt));
  if (const auto* loop = stmt.as<Parallel>()) return lower_parallel(*loop, stmt.where());
  return stmt;
}

Stmt in_row_major_order(const Stmt& body) {
  BufferMap plain;
  for (const Buffer& buffer : buffers_in(body)) {
    if (buffer->order) plain[buffer] = changed(buffer, [](BufferNode& node) { node.order.reset(); });
  }
  return replace_buffers(body, plain);
}

}  // namespace

Launch lower_tasks(Launch launch, const Context& context) {
  Stmt body = rewrite(in_row_major_order(launch.body), snapshot_starts);
  body = rewrite_each<Gemm>(body, [&](Gemm gemm, const Stmt& stmt) {
    const Stmt expansion = gemm.pattern ? expand_sparse_operand(gemm, stmt.where()) : Stmt();
    GemmStager stager(gemm, stmt.where());
    Stmt lowered = block({expansion, stager.lower()});
    context.report.gemms.push_back(stager.entry());
    return lowered;
  });
  body = rewrite_each<Scan>(rewrite_each<Reduce>(body, lower_reduce), lower_scan);
  launch.body = rewrite(body, lower_loop);
  return launch;
}

}  // namespace tegula
