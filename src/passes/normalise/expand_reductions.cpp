// Spells reductions and scans as parallel loops, so that inference and lowering need to know only those.
#include <bit>
#include <cmath>

#include "analysis/folds.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

constexpr int64_t kMostUnrolledSteps = 33;

Exprs without(Exprs indices, int axis) {
  indices.erase(indices.begin() + axis);
  return indices;
}

/// Each thread folds what it holds into a partial result, the partial results are combined, and the total joins `to`.
Stmt expand(const Reduce& reduce, const SourceLocation& where) {
  const Shape shape = constant_shape(reduce.from);
  const Shape result_shape = constant_shape(reduce.to);
  Shape kept = shape;
  kept.erase(kept.begin() + reduce.axis);
  const DType type = reduce.to->type;
  // Choosing among narrow floats rounds nothing, so it is done in the type that the hardware compares.
  const DType held = is_float(type) && bits_of(type) < 32 && reduce.combiner != Combiner::Add ? DType::Float32 : type;
  const auto term = [&](const Exprs& at) {
    const Expr value = cast(held, cast(type, load({reduce.from, at})));
    return reduce.absolute && (is_float(type) || is_signed(type)) ? call(Function::Abs, {value}) : value;
  };
  // The same indices, where the shapes differ only in axes of extent 1.
  const auto in_result = [&](const Exprs& at) {
    Exprs coordinates;
    for (size_t axis = 0; axis < kept.size(); ++axis) {
      if (kept[axis] != 1) coordinates.push_back(at[axis]);
    }
    return Region::whole(reduce.to).at(coordinates);
  };

  const Buffer partial = changed(make_buffer(reduce.to->name + "_partial", held, Scope::Fragment, result_shape, where),
                                 [](BufferNode& node) { node.partial = true; });
  const auto update = [&](const Exprs& at) -> Stmt {
    return {Update{{partial, in_result(without(at, reduce.axis)).indices}, term(at), reduce.combiner}, where};
  };
  const auto finish = [&](const Exprs& at) {
    const Expr total = cast(type, load({partial, at}));
    return assign({reduce.to, at}, reduce.clear ? total : combine(reduce.combiner, load({reduce.to, at}), total),
                  where);
  };
  return block({{Fill{Region::whole(partial), start_of(reduce, held)}, where},
                parallel(shape, update, where),
                {Combine{partial, reduce.combiner}, where},
                parallel(result_shape, finish, where)});
}

bool is_in_place(const Scan& scan) {
  return scan.from.buffer == scan.to.buffer && same(scan.from.starts, scan.to.starts) &&
         scan.from.extents == scan.to.extents;
}

bool runs_in_result(const Scan& scan) {
  return scan.to.buffer->scope == Scope::Shared &&
         (is_in_place(scan) || root(scan.from.buffer) != root(scan.to.buffer));
}

/// A scan runs in shared memory: in its result, if that lies there. Each line is cut into chunks that threads scan
/// alone; then the chunks' totals are scanned, and each chunk takes in the total before it.
Stmt expand(const Scan& scan, const SourceLocation& where, int threads) {
  const Shape shape = scan.to.squeezed();
  if (shape.empty()) return {Copy{.from = scan.from, .to = scan.to}, where};
  const int64_t length = shape[scan.axis];
  Shape line_shape = shape;
  line_shape.erase(line_shape.begin() + scan.axis);
  const int64_t lines = volume(line_shape);
  const int64_t wanted = std::min(ceil_divide(threads, lines), static_cast<int64_t>(std::sqrt(length)));
  const bool in_result = runs_in_result(scan);
  // Chunks start an odd number of elements apart, and so in different banks. Scratch can have gaps between equal ones.
  const auto equal_parts = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)));
  const bool has_gaps = !in_result && equal_parts > 1 && length % (2 * equal_parts) == 0;
  const int64_t run = has_gaps ? length / equal_parts : ceil_divide(length, wanted) | (wanted > 1 ? 1 : 0);
  const int64_t chunks = ceil_divide(length, run);

  const DType type = scan.to.buffer->type;
  const Buffer work = make_buffer(scan.to.buffer->name + "_scan", type, Scope::Shared,
                                  {lines, (length + (has_gaps ? chunks : 0)) | 1}, where);
  const Buffer totals = make_buffer(scan.to.buffer->name + "_totals", type, Scope::Shared, {chunks, lines}, where);
  const auto line_of = [&](const Exprs& at) { return row_major(without(at, scan.axis), line_shape); };
  const auto step_of = [&](const Exprs& at) { return scan.reverse ? Expr(length - 1) - at[scan.axis] : at[scan.axis]; };
  // The running value stays in a register, so that no step's load waits for the store before it.
  const Element carried{make_buffer(scan.to.buffer->name + "_carried", type, Scope::Local, {1}, where), {0}};
  const auto start_from = [&](const Element& first) {
    return block({{Allocate{carried.buffer}, where}, assign(carried, load(first), where)});
  };
  const auto accumulate = [&](const Element& to) {
    return block(
        {assign(carried, combine(scan.combiner, load(carried), load(to)), where), assign(to, load(carried), where)});
  };
  const auto unrolled_if_short = [](int64_t steps) { return steps <= kMostUnrolledSteps ? For::kUnrollFully : 0; };
  const auto running = [&](const Expr& line, const Expr& step) {
    if (!in_result) return Element{work, {line, has_gaps ? step + step / run : step}};
    Exprs at = unravel(line, line_shape);
    at.insert(at.begin() + scan.axis, scan.reverse ? Expr(length - 1) - step : step);
    return scan.to.at(at);
  };
  const auto running_at = [&](const Exprs& at) {
    return in_result ? scan.to.at(at) : running(line_of(at), step_of(at));
  };

  const auto gather = [&](const Exprs& at) { return assign(running_at(at), load(scan.from.at(at)), where); };
  const auto scan_chunk = [&](const Exprs& at) {
    const Expr start = at[0] * run;
    const auto one_step = [&](const Expr& step) {
      return when(start + step + 1 < length, accumulate(running(at[1], start + step + 1)));
    };
    return block({start_from(running(at[1], start)), repeat("step", run - 1, one_step, unrolled_if_short(run)),
                  chunks > 1 ? assign({totals, at}, load(carried), where) : Stmt()});
  };
  const auto scan_totals = [&](const Exprs& at) {
    const auto one_chunk = [&](const Expr& chunk) { return accumulate({totals, {chunk + 1, at[0]}}); };
    return duplicate(
        block({start_from({totals, {0, at[0]}}), repeat("chunk", chunks - 2, one_chunk, unrolled_if_short(chunks))}));
  };
  const auto scatter = [&](const Exprs& at) {
    const Expr own = load(running_at(at));
    const Expr chunk = step_of(at) / run;
    const Expr joined = combine(scan.combiner, load({totals, {chunk - 1, line_of(at)}}), own);
    return assign(scan.to.at(at), chunks > 1 ? select(chunk > 0, joined, own) : own, where);
  };
  return block({in_result && is_in_place(scan) ? Stmt() : parallel(shape, gather, where),
                parallel({chunks, lines}, scan_chunk, where),
                chunks > 2 ? parallel({lines}, scan_totals, where) : Stmt(),
                in_result && chunks == 1 ? Stmt() : parallel(shape, scatter, where)});
}

/// The first or the second half of a region, along an axis of its squeezed extents.
Region half_of(Region region, int squeezed_axis, bool second) {
  size_t axis = 0;
  while (region.extents[axis] == 1 || squeezed_axis-- > 0) ++axis;
  const int64_t first = region.extents[axis] / 2;
  region.starts[axis] = region.starts[axis] + (second ? first : 0);
  region.extents[axis] = second ? region.extents[axis] - first : first;
  return region;
}

/// Takes a scan's lines in groups whose scratch fits in `most_bytes`, as far as they can be parted.
Stmt expand_in_groups(const Scan& scan, const SourceLocation& where, int threads, int64_t most_bytes) {
  const Shape shape = scan.to.squeezed();
  const int across = scan.axis == 0 ? 1 : 0;
  const bool fits = runs_in_result(scan) || volume(shape) * bytes_of(scan.to.buffer->type) <= most_bytes;
  const bool overlaps = !is_in_place(scan) && root(scan.from.buffer) == root(scan.to.buffer);
  // A half with one line would lose that axis, which `scan.axis` counts.
  if (fits || overlaps || shape.size() < 2 || shape[across] < 4) return expand(scan, where, threads);
  Stmts halves;
  for (const bool second : {false, true}) {
    Scan half = scan;
    half.from = half_of(scan.from, across, second);
    half.to = half_of(scan.to, across, second);
    halves.push_back(expand_in_groups(half, where, threads, most_bytes));
  }
  return block(halves);
}

}  // namespace

Launch expand_reductions(Launch launch, const Context& context) {
  launch.body = rewrite_each<Reduce>(launch.body,
                                     [](const Reduce& node, const Stmt& stmt) { return expand(node, stmt.where()); });
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* scan = stmt.as<Scan>();
    return scan ? expand_in_groups(*scan, stmt.where(), site.team.count, context.budget.most_scratch_bytes()) : stmt;
  });
  return launch;
}

}  // namespace tegula
