#include "ir/loops.h"
#include "ir/traits.h"

#include <algorithm>
#include <cstdlib>

#include "analysis/effects.h"
#include "builder/control.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/jumps.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// A deeper ring gains nothing, and each depth that does not fit costs a compile.
constexpr int kMostStages = 32;

Expr bound_of(Builder& builder, const Expr& value) {
  const Expr bound = as_index(value, "a loop's bound", builder.where);
  // The extent is simplified as an index is, so a hash must be behind a name.
  const bool is_hash = holds_hash(bound) && !same(builder.facts().hide_hashes(bound), bound);
  return is_hash ? builder.let("bound", bound) : builder.snapshot("bound", bound);
}

/// With a step up to this, rounding a length up overflows only if that is all but too long anyway.
constexpr int64_t kLargestSmallStep = int64_t{1} << 16;

Expr ceiling_quotient(const Expr& a, const Expr& b) {
  if (a.constant() || !b.constant()) return (a - 1) / b + 1;
  if (b.constant() <= kLargestSmallStep) return (a + b - 1) / b;
  return a / b + minimum(a % b, 1);  // The normal form of either of the others adds the step to `a`.
}

bool are_far_apart(const Expr& a, const Expr& b) {
  const auto is_small_constant = [](const Expr& value) { return value.constant() && value->type == DType::Int32; };
  return is_small_constant(a) && is_small_constant(b) && std::abs(a->integer - b->integer) > INT32_MAX;
}

/// `values` without the thread index; none, if one of them needs it.
Exprs all_agreed(Builder& builder, Exprs values) {
  for (Expr& value : values) {
    value = if_agreed(builder, value);
    if (!value) return {};
  }
  return values;
}

void enter(Frame& frame, const Var& variable, const Expr& extent) {
  frame.reachable = frame.reachable && !frame.facts.prove(extent <= 0);
  frame.facts = frame.facts.within(variable, extent);
  frame.condition = both(frame.condition ? frame.condition : boolean(true), extent > 0);
  frame.variables.insert(variable->integer);
}

bool needs_equal_rounds(const Stmt& stmt) {
  if (waits_for_team(stmt)) return true;
  if (const auto* barrier = stmt.as<Barrier>()) return barrier->span == Barrier::Span::Grid;
  return !stmt.is<Block, If, For, While>() && is_collective(stmt);
}

/// Opens a loop from 0 that `finish` completes, and gives the user's value.
Expr open_counted(Builder& builder, const std::string& name, const Bounds& bounds,
                  const std::function<void(For&, const Frame&)>& finish) {
  if (!builder.in_launch()) {
    throw UnsupportedError(builder.where, "a loop with run-time bounds must be inside T.Kernel");
  }
  const Expr start = bound_of(builder, bounds.start);
  const Expr stop = bound_of(builder, bounds.stop);
  const Expr step = bound_of(builder, bounds.step);
  if (step.is(0)) throw Error(builder.where, "a loop's step cannot be 0");
  if (const Expr ends = either(negation(equal(step, 0)), equal(start, stop));
      !step.constant() && builder.is_known_at_call(ends)) {
    builder.require({ends, text("at {}, the loop's step `{}` is 0", builder.where.brief(), to_string(step))});
  }
  const Expr upward = builder.facts().simplify(step > 0);
  // Constants are folded at once, in their type.
  const Expr end = are_far_apart(start, stop) ? cast(DType::Int64, stop) : stop;
  Expr extent = select(upward, ceiling_quotient(end - start, step), ceiling_quotient(start - end, 0 - step));
  extent = builder.facts().simplify(extent);
  const Var variable(name, extent->type);
  Frame& frame = builder.open(Frame::Kind::Loop, [=, &builder](const Frame& finished) {
    For loop{variable, extent, block(finished.body)};
    if (depends_on_thread(builder, extent) && needs_team(loop.body)) {
      // Threads that have left the loop can still come to its barriers, which a pass sees to.
      const bool may_differ = !any_of(loop.body, needs_equal_rounds) && !if_agreed(builder, extent);
      if (!may_differ)
        loop.extent = agreed(builder, extent, "the length of a loop round a tile operation or a wait", finished.where);
    }
    if (!loop.extent.constant() && !(start.is(0) && step.is(1))) {
      loop.span = {start, stop, step};
      if (!same(loop.extent, extent)) loop.span = all_agreed(builder, loop.span);
    }
    finish(loop, finished);
    return loop.body ? Stmt(loop, finished.where) : Stmt();
  });
  enter(frame, variable, extent);
  const Expr value = start + variable * step;
  return same(end, stop) || step->type == DType::Int64 ? value : cast(DType::Int32, value);
}

/// The statements that the entries of a schedule stand for.
Stmts scheduled_statements(const Frame& frame, size_t entries) {
  const Effects whole = effects_of(block(frame.body));
  Stmts all;
  Stmts working;
  for (const Step& step : frame.steps) {
    all.push_back(step.stmt);
    const bool reads_written = step.stmt && std::ranges::any_of(effects_of(step.stmt).reads, [&](const Buffer& buffer) {
                                 return whole.clobbers(buffer);
                               });
    if (!step.is_binding || reads_written) working.push_back(step.stmt);
  }
  if (entries == working.size()) return working;
  if (entries == all.size()) return all;
  throw Error(frame.where, "order and stage have {} entries, but the body of T.Pipelined has {} statements", entries,
              working.size());
}

void check_schedule(const Frame& frame, const Schedule& schedule) {
  const Stmts statements = scheduled_statements(frame, schedule.stage.size());
  std::vector<Effects> effects;
  for (const Stmt& stmt : statements) effects.push_back(stmt ? effects_of(stmt) : Effects());
  const auto rank = [&](size_t index) { return std::pair(schedule.stage[index], schedule.order[index]); };
  for (size_t consumer = 0; consumer < statements.size(); ++consumer) {
    for (size_t producer = 0; producer < consumer; ++producer) {
      if (rank(producer) < rank(consumer) || schedule.stage[consumer] < 0) continue;
      for (const Buffer& buffer : effects[producer].writes) {
        if (!effects[consumer].reads.contains(buffer)) continue;
        throw Error(statements[consumer].where(),
                    "T.Pipelined puts this statement (stage {}, order {}) before the one at {} that writes `{}` for it "
                    "(stage {}, order {})",
                    schedule.stage[consumer], schedule.order[consumer], statements[producer].where().brief(),
                    buffer->name, schedule.stage[producer], schedule.order[producer]);
      }
    }
  }
}

/// Makes one loop of `outer` and a Parallel that its body ends in, with only bindings before it.
void merge_nest(Parallel& outer, const SourceLocation& where) {
  if (!contains<Parallel>(outer.body)) return;
  Stmts statements = statements_of(outer.body);
  const Stmt last = statements.back();
  statements.pop_back();
  const auto* inner = last.as<Parallel>();
  const auto is_binding = [&](const Stmt& stmt) {
    return stmt.is<Let>() && !effects_of(stmt).conflicts(effects_of(last));
  };
  if (!inner || !std::ranges::all_of(statements, is_binding)) {
    throw Error(where, "a T.Parallel inside another must be the whole body of the outer one")
        .hint("write one T.Parallel over all the axes, or make the inner loop T.serial");
  }
  for (const Expr& extent : inner->extents) {
    const bool varies =
        std::ranges::any_of(outer.axes, [&](const Var& axis) { return uses(extent, axis); }) ||
        std::ranges::any_of(statements, [&](const Stmt& stmt) { return uses(extent, stmt.as<Let>()->variable); });
    if (!varies) continue;
    throw Error(last.where(), "the extent `{}` of a nested T.Parallel depends on the outer loop", to_string(extent))
        .hint("loop to a fixed extent and guard the body with `if`");
  }
  outer.axes.insert(outer.axes.end(), inner->axes.begin(), inner->axes.end());
  outer.extents.insert(outer.extents.end(), inner->extents.begin(), inner->extents.end());
  outer.coalesced_width = std::max(outer.coalesced_width, inner->coalesced_width);
  statements.push_back(inner->body);
  outer.body = block(statements);
}

/// Whether the body may leave the loop, change its condition, or let other threads change it.
bool can_end(const While& loop) {
  if (!loop.body) return false;
  if (contains<Jump, Atomic>(loop.body) || any_of(loop.body, orders_memory)) return true;
  const Effects effects = effects_of(loop.body);
  return std::ranges::any_of(effects_of(loop.condition).reads,
                             [&](const Buffer& buffer) { return effects.clobbers(buffer); });
}

}  // namespace

Expr open_serial(Builder& builder, const std::string& name, const Bounds& bounds, bool vectorized, int unroll) {
  return open_counted(builder, name, bounds, [=](For& loop, const Frame&) {
    loop.kind = vectorized ? For::Kind::Vectorized : For::Kind::Serial;
    loop.unroll = unroll;
  });
}

Expr open_pipelined(Builder& builder, const std::string& name, const Bounds& bounds, const Schedule& schedule) {
  builder.require_team("T.Pipelined");
  if (schedule.stages < 0) throw Error(builder.where, "num_stages cannot be negative, but is {}", schedule.stages);
  if (schedule.order.size() != schedule.stage.size()) {
    throw Error(builder.where, "order has {} entries but stage has {}", schedule.order.size(), schedule.stage.size());
  }
  return open_counted(builder, name, bounds, [=](For& loop, const Frame& frame) {
    loop.stages = std::min(schedule.stages, kMostStages);
    if (schedule.stage.empty() || schedule.grouped) return;
    check_schedule(frame, schedule);
    loop.stages = static_cast<int>(std::clamp<int64_t>(std::ranges::max(schedule.stage), -1, kMostStages - 1)) + 1;
  });
}

Exprs open_parallel(Builder& builder, const std::vector<std::string>& names, const Exprs& extents,
                    const std::optional<ThreadLayout>& layout, int coalesced_width) {
  builder.launch("T.Parallel");
  if (extents.empty()) throw Error(builder.where, "T.Parallel needs at least one extent");
  if (layout && !builder.top().axes.empty()) {
    throw Error(builder.where, "only the outermost T.Parallel of a nest may have a loop_layout")
        .hint("give that one a layout with all the nest's axes");
  }
  Parallel loop{.coalesced_width = coalesced_width};
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const Expr extent = builder.facts().simplify(bound_of(builder, extents[axis]));
    if (extent.constant() > INT32_MAX) {
      throw Error(builder.where, "an extent of T.Parallel is {}, but the limit is {}", to_string(extent), INT32_MAX);
    }
    loop.extents.push_back(cast(DType::Int32, agreed(builder, extent, "an extent of T.Parallel", builder.where)));
    loop.axes.emplace_back(names.size() == extents.size() ? names[axis] : text("i{}", axis));
  }
  const bool is_outermost = builder.top().axes.empty();
  const bool runs = builder.top().reachable && std::ranges::none_of(loop.extents, [&](const Expr& extent) {
                      return builder.facts().prove(extent <= 0);
                    });
  Frame& frame = builder.open(Frame::Kind::Parallel, [=, &builder](const Frame& finished) -> Stmt {
    Parallel whole = loop;
    whole.body = without_continue(block(finished.body), finished.where);
    if (!whole.body || !runs) return {};
    merge_nest(whole, finished.where);
    if (layout) apply_loop_layout(builder, whole, *layout, finished.where);
    return is_outermost ? with_checked_extents(builder, whole, finished.where) : Stmt(whole, finished.where);
  });
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    enter(frame, loop.axes[axis], loop.extents[axis]);
    frame.axes.push_back(loop.axes[axis]);
  }
  return {loop.axes.begin(), loop.axes.end()};
}

Stmt with_checked_extents(Builder& builder, Parallel loop, const SourceLocation& where) {
  Stmts steps;
  for (Expr& extent : loop.extents) {
    if (extent->op != Op::Cast || extent->operands[0]->type != DType::Int64) continue;
    const Expr wide = extent->operands[0];
    steps.push_back(builder.require({wide <= INT32_MAX, text("at {}, the extent `{}` is over the limit of {}",
                                                             where.brief(), to_string(wide), INT32_MAX)}));
    if (builder.facts().bounds(wide).least < INT32_MIN) extent = cast(DType::Int32, maximum(wide, 0));
  }
  steps.emplace_back(std::move(loop), where);
  return block(steps);
}

Exprs open_persistent(Builder& builder, const Exprs& domain, const Expr& wave_size, const Expr& index,
                      const Expr& group_size) {
  builder.launch("T.Persistent");
  if (domain.empty()) throw Error(builder.where, "the domain of T.Persistent needs at least one extent");
  Exprs extents;
  for (const Expr& extent : domain) extents.push_back(maximum(bound_of(builder, extent), 0));
  const Expr last = extents.back();
  Expr rows = 1;
  for (size_t axis = 0; axis + 1 < extents.size(); ++axis) rows = rows * extents[axis];
  const Expr group = maximum(minimum(bound_of(builder, group_size), last), 1);
  const Expr position = open_serial(builder, "wave", {index, rows * last, wave_size});
  if (rows.is(0) || last.is(0)) return Exprs(extents.size(), 0);

  const Expr first = position / (rows * group) * group;
  const bool even = builder.facts().prove(equal(last % group, 0));
  const Expr width = even ? group : minimum(group, last - first);
  const Expr within = position % (rows * group);
  Exprs point(extents.size());
  point.back() = builder.bind("tile", first + within % width);
  Expr row = within / width;
  for (size_t axis = extents.size() - 1; axis-- > 0;) {
    point[axis] = builder.bind("tile", axis == 0 ? row : row % extents[axis]);
    row = row / extents[axis];
  }
  return point;
}

bool open_while(Builder& builder, const std::function<std::optional<Expr>()>& condition) {
  const SourceLocation where = builder.where;
  builder.open(Frame::Kind::Loop);
  const std::optional<Expr> made = condition();
  if (!made) {
    Frame frame = builder.take();
    builder.top().variables.merge(frame.variables);
    builder.top().buffers.merge(frame.buffers);
    builder.append(block(frame.body));
    return false;
  }
  builder.launch("`while` on a run-time value");
  Expr test = truth(*made);
  builder.check(test);
  Frame& frame = builder.top();
  frame.facts = frame.facts.assuming(test);
  if (!frame.body.empty()) {
    builder.append({If{negation(test), {Jump{}, where}}, where});
    test = boolean(true);
  }
  frame.wrap = [test](const Frame& finished) {
    const While loop{test, block(finished.body)};
    if (!can_end(loop)) {
      throw Error(finished.where, "nothing in this loop changes its condition `{}`", to_string(test))
          .hint("rebinding a name does not carry its value round a loop; use T.alloc_var");
    }
    return Stmt(loop, finished.where);
  };
  return true;
}

void jump(Builder& builder, bool breaks) {
  const auto& frames = builder.frames();
  const auto loop = std::find_if(frames.rbegin(), frames.rend(), [](const Frame& frame) {
    return frame.kind == Frame::Kind::Loop || frame.kind == Frame::Kind::Parallel;
  });
  if (loop == frames.rend()) throw Error(builder.where, "there is no run-time loop here to leave");
  if (breaks && loop->kind == Frame::Kind::Parallel) {
    throw Error(builder.where, "`break` cannot leave T.Parallel, whose iterations have no order")
        .hint("guard the body with `if`");
  }
  builder.emit({Jump{breaks}, builder.where});
}

}  // namespace tegula::builder
