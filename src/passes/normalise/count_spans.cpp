// Counts the rounds of a loop from a start to a stop in the unsigned type, where their distance cannot overflow.
//
//   for k < (hi - lo + 3) / 4   =>   for k < (lo < hi ? (uint32(hi) - uint32(lo) - 1) / 4 + 1 : 0)
//
// Data and scalar parameters may be anything: the least and greatest of no values lie at the two ends of their type.
// Sizes have room to spare, or are widened. The old extent stays as an assumption, since facts about it are exact.
#include <algorithm>
#include <utility>

#include "analysis/dependence.h"
#include "analysis/form.h"
#include "analysis/spans.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

bool has_span(const Stmt& stmt) { return stmt.is<For>() && !stmt.as<For>()->span.empty(); }

bool lies_in(const Interval& range, DType type) {
  const Interval room = intersection(range_of(type), {INT64_MIN + 1, INT64_MAX - 1});
  return range.least >= room.least && range.most <= room.most;
}

/// Whether the distance from `low` to `high` fits `type`, also when it is rounded up to a multiple of `stride`.
bool distance_fits(const Expr& low, const Expr& high, const Expr& stride, DType type, const Facts& facts) {
  const auto values = [&](const Expr& bound) { return intersection(facts.bounds(bound), range_of(bound->type)); };
  const Interval distance =
      intersection(values(high) + values(low) * Interval{-1, -1}, facts.bounds(cast(DType::Int64, high) - low));
  const Interval rounding = stride.constant() ? Interval{0, *stride.constant() - 1} : Interval{-1, 0};
  return lies_in(distance + rounding, type);
}

Expr rounds_between(const Expr& low, const Expr& high, const Expr& stride, DType type) {
  const DType counter = type == DType::Int32 ? DType::UInt32 : DType::UInt64;
  const Expr last = (cast(counter, high) - cast(counter, low) - integer(1, counter)) / cast(counter, stride);
  return select(low < high, cast(type, minimum(last, integer(range_of(type).most - 1, counter))) + 1, integer(0, type));
}

bool may_overflow(const Exprs& span, DType type, const Facts& facts) {
  const Expr& step = span[2];
  return (!facts.prove(step < 0) && !distance_fits(span[0], span[1], step, type, facts)) ||
         (!facts.prove(step > 0) && !distance_fits(span[1], span[0], 0 - step, type, facts));
}

/// A step of 0 gives no rounds.
For counted_exactly(For loop, const Exprs& span, const Facts& facts, const SourceLocation& where) {
  const DType type = loop.extent->type;
  const Expr& step = span[2];
  const Expr up = rounds_between(span[0], span[1], step, type);
  const Expr down = rounds_between(span[1], span[0], 0 - step, type);
  loop.body = block({{Assume{loop.variable < loop.extent}, where}, loop.body});
  loop.extent = select(facts.simplify(step > 0), up, select(facts.simplify(step < 0), down, integer(0, type)));
  return loop;
}

}  // namespace

Launch count_spans(Launch launch, const Context& context) {
  if (!launch.body || !any_of(launch.body, has_span)) return launch;
  const Dependence on_input(launch.body, [&](const Expr& leaf) {
    return leaf->op == Op::Load || std::ranges::any_of(context.program.parameters, [&](const Parameter& parameter) {
             return parameter.scalar.get() == leaf.get();
           });
  });
  const bool widens = may_be_huge(context.program);
  launch.body = rewrite(launch.body, context.facts(launch), [&](const Stmt& stmt, const Facts& facts) -> Stmt {
    if (!has_span(stmt)) return stmt;
    For loop = *stmt.as<For>();
    const Exprs span = std::exchange(loop.span, {});
    const auto gets_wider = [&](const Expr& bound) {
      return widens && bound->type == DType::Int32 && !facts.is_data(bound) &&
             !lies_in(facts.bounds(bound), bound->type);
    };
    const bool may_miscount = !facts.prove(binary(Op::NotEqual, span[2], 0)) ||
                              (on_input.of(loop.extent) && may_overflow(span, loop.extent->type, facts));
    if (!may_miscount || std::ranges::any_of(span, gets_wider)) return {loop, stmt.where()};
    return {counted_exactly(loop, span, facts, stmt.where()), stmt.where()};
  });
  return launch;
}

}  // namespace tegula
