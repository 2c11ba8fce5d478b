#include "builder/witness.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "analysis/overruns.h"
#include "ir/jumps.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// Past this many points, a loop is followed only at its last value.
constexpr size_t kMostPointsFollowed = 64;

/// Values of the variables with which a statement certainly runs.
struct Points {
  std::vector<Column> columns;
  size_t count = 1;

  std::optional<Shape> values(const Expr& expr) const {
    return expr->reads_memory || is_float(expr->type) ? std::nullopt : evaluate(expr, columns, count);
  }

  Points picked(const std::vector<size_t>& points) const {
    Points result{{}, points.size()};
    for (const Column& column : columns) {
      Column& kept = result.columns.emplace_back(Column{column.variable});
      for (const size_t point : points) kept.values.push_back(column.values[point]);
    }
    return result;
  }

  Points where(const Expr& condition) const {
    const Shape holds = values(condition).value_or(Shape());
    std::vector<size_t> points;
    for (size_t point = 0; point < holds.size(); ++point) {
      if (holds[point] != 0) points.push_back(point);
    }
    return picked(points);
  }

  /// With `variable` at each end of its range. A loop that can be left early is sure only of its first iteration.
  Points within(const Var& variable, const Expr& extent, bool reaches_end = true) const {
    const Shape extents = values(extent).value_or(Shape());
    std::vector<size_t> points;
    Column column{variable};
    for (size_t point = 0; point < extents.size(); ++point) {
      if (extents[point] < 1) continue;
      const int64_t last = reaches_end ? extents[point] - 1 : 0;
      points.push_back(point);
      column.values.push_back(last);
      if (last == 0 || count >= kMostPointsFollowed) continue;
      points.push_back(point);
      column.values.push_back(0);
    }
    Points result = picked(points);
    result.columns.push_back(column);
    return result;
  }
};

/// One step on the way to a statement: into a loop, or past a test. A variable alone is unknown from there on.
struct Waypoint {
  Var variable;
  Expr extent;
  bool reaches_end = true;
  Expr condition;
};

/// Whether a call can compute it, with the few operations that it has.
bool is_simple_formula(const Expr& expr) {
  const bool is_arithmetic = expr->op >= Op::Add && expr->op <= Op::Negate;
  const bool is_logic = expr->op >= Op::Equal && expr->op <= Op::Select;
  const bool is_widening = expr->op == Op::Cast && expr->type == DType::Int64;
  return !is_float(expr->type) && (expr->operands.empty() || is_arithmetic || is_logic || is_widening) &&
         std::ranges::all_of(expr->operands, is_simple_formula);
}

class Witness {
 public:
  Witness(const Builder& builder, Launch& launch) : builder_(builder), launch_(launch) {
    path_.push_back({launch.thread, launch.threads});
    for (size_t axis = 0; axis < launch.grid.size(); ++axis) path_.push_back({launch.blocks[axis], launch.grid[axis]});
  }

  std::vector<Overrun> masked;
  BufferMap grown;

  void follow(const Stmt& stmt, const Facts& facts) {
    const OverrunFinder::Found found = finder_.in(stmt, facts);
    for (const Overrun& access : found.used) {
      if (grown.contains(access.region.buffer)) continue;
      settle_if_witnessed(access);
      require_at_call(access);
      note_if_masked(access);
    }
    for (const Overrun& read : found.named) note_if_masked(read);

    const size_t depth = path_.size();
    const auto* branch = stmt.as<If>();
    enter(stmt);
    map_children(stmt, facts, [&](const Stmt& inner, const Facts& known) {
      if (branch)
        path_.push_back(past(inner.id() == branch->then.id() ? branch->condition : negation(branch->condition)));
      follow(inner, known);
      if (branch) path_.pop_back();
      if (stmt.is<Block>()) pass(inner);
      return inner;
    });
    path_.resize(depth);
  }

 private:
  static Waypoint past(const Expr& condition) { return {.condition = condition}; }
  static Waypoint unknown() { return past(Var("reached", DType::Bool)); }

  void enter(const Stmt& stmt) {
    if (const auto* loop = stmt.as<For>()) path_.push_back({loop->variable, loop->extent, !jumps_out(loop->body)});
    if (stmt.is<While>()) path_.push_back(unknown());
    if (const auto* team = stmt.as<Team>())
      path_.push_back(past(both(launch_.thread >= team->first, launch_.thread < team->first + team->count)));
    if (const auto* nest = stmt.as<Parallel>()) {
      // Which thread runs an iteration is not known yet, so only the tests so far can use its index.
      path_.push_back({.variable = launch_.thread});
      for (size_t axis = 0; axis < nest->axes.size(); ++axis) path_.push_back({nest->axes[axis], nest->extents[axis]});
    }
  }

  void pass(const Stmt& stmt) {
    if (const auto* promise = stmt.as<Assume>()) path_.push_back(past(promise->condition));
    if (const auto* check = stmt.as<Assert>()) path_.push_back(past(check->condition));
    if (jumps_out(stmt)) path_.push_back(unknown());
  }

  Points points_here() const {
    Points points;
    for (const Waypoint& step : path_) {
      const bool is_block = std::ranges::count(launch_.blocks, step.variable.get(), &Expr::get) > 0;
      if (step.condition) {
        points = points.where(step.condition);
      } else if (step.extent) {
        points = points.within(step.variable, is_block && !step.extent.constant() ? 1 : step.extent, step.reaches_end);
      } else {
        std::erase_if(points.columns, [&](const Column& column) { return same(column.variable, step.variable); });
      }
    }
    return points;
  }

  /// The extent that a fragment needs, if this is a store that a Parallel indexes by an axis and the program names only
  /// single elements of it. Nothing then depends on its shape.
  std::optional<int64_t> room_for(const Overrun& access) const {
    const Buffer& buffer = access.region.buffer;
    const auto loop = std::ranges::find_if(
        path_, [&](const Waypoint& step) { return step.extent && same(step.variable, access.start()); });
    if (access.load || buffer->scope != Scope::Fragment || buffer->base || buffer->partial || loop == path_.end() ||
        builder_.notes.changed.contains(buffer)) {
      return std::nullopt;
    }
    bool is_parallel = false;
    bool needs_shape = false;
    walk(launch_.body, [&](const Stmt& stmt) {
      if (const auto* nest = stmt.as<Parallel>())
        is_parallel |= std::ranges::count(nest->axes, loop->variable.get(), &Expr::get) > 0;
      for (const Access& other : own_accesses(stmt)) {
        needs_shape |= root(other.buffer) == buffer && (other.buffer != buffer || other.starts.empty() ||
                                                        volume(other.extents) > 1 || stmt.is<Copy, Fill>());
      }
    });
    return is_parallel && !needs_shape ? loop->extent.constant() : std::nullopt;
  }

  void settle_if_witnessed(const Overrun& access) {
    const Points points = points_here().where(access.evaluated).where(access.matters);
    const Shape starts = points.where(negation(access.is_inside())).values(access.start()).value_or(Shape());
    if (starts.empty()) return;
    const Buffer& buffer = access.region.buffer;
    if (const auto extent = room_for(access)) {
      grown[buffer] = changed(buffer, [&](BufferNode& node) { node.shape[access.axis] = *extent; });
      return;
    }
    throw Error(access.where, "axis {} of `{}`, which has the shape {}, is accessed at {} when `{}` is {}", access.axis,
                buffer->name, describe(buffer->shape),
                starts[0] < 0 ? starts[0] : starts[0] + access.region.extents[access.axis] - 1,
                to_string(access.start()), starts[0])
        .hint("only global tensors have a guard; test the index, or pad the buffer");
  }

  void note_if_masked(const Overrun& access) {
    if (access.load && points_here().where(access.evaluated).where(negation(access.is_inside())).count > 0)
      masked.push_back(access);
  }

  void require_at_call(const Overrun& access) {
    for (const bool at_end : {false, true}) {
      Substitution values;
      Expr reached = boolean(true);
      for (const Waypoint& step : path_) {
        if (step.condition) {
          reached = both(reached, substitute(step.condition, values));
        } else if (step.extent) {
          const Expr extent = substitute(step.extent, values);
          reached = both(reached, extent > 0);
          values.emplace_back(step.variable, at_end && step.reaches_end ? extent - 1 : integer(0, extent->type));
        } else {
          std::erase_if(values, [&](const auto& entry) { return same(entry.first, step.variable); });
        }
      }
      reached = both(reached, substitute(both(access.evaluated, access.matters), values));
      const Expr fails = both(reached, negation(substitute(access.is_inside(), values)));
      if (!builder_.is_known_at_call(fails) || !is_simple_formula(fails)) continue;
      const Expr holds = builder_.facts().simplify(negation(fails));
      const auto is_same = [&](const Stmt& other) { return same(other.as<Assert>()->condition, holds); };
      if (holds.is(1) || std::ranges::any_of(launch_.requirements, is_same)) continue;
      const Buffer& buffer = access.region.buffer;
      const std::string message =
          text("at {}, the index `{}` leaves axis {} of `{}`, which has the shape {}", access.where.brief(),
               to_string(access.start()), access.axis, buffer->name, describe(buffer->shape));
      launch_.requirements.emplace_back(Assert{holds, message}, access.where);
    }
  }

  const Builder& builder_;
  Launch& launch_;
  OverrunFinder finder_;
  std::vector<Waypoint> path_;
};

}  // namespace

void settle_overruns(const Builder& builder, Launch& launch) {
  if (!launch.body) return;
  Facts facts = builder.facts().within(launch.thread, launch.threads);
  for (size_t axis = 0; axis < launch.grid.size(); ++axis) facts = facts.within(launch.blocks[axis], launch.grid[axis]);
  const Stmts requirements = launch.requirements;
  Witness witness(builder, launch);
  witness.follow(launch.body, facts);
  if (!witness.grown.empty()) {
    launch.body = replace_buffers(launch.body, witness.grown);
    launch.requirements = requirements;
    return settle_overruns(builder, launch);
  }
  launch.body = with_guarded_loads(launch.body, witness.masked);
}

}  // namespace tegula::builder
