#include "builder/witness.h"

#include <algorithm>

#include "analysis/evaluate.h"
#include "builder/control.h"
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

void check_box(const Region& region, const Points& points, const SourceLocation& where) {
  const Buffer& buffer = region.buffer;
  if (buffer->scope == Scope::Global) return;
  for (size_t axis = 0; axis < region.starts.size(); ++axis) {
    const Expr& start = region.starts[axis];
    const int64_t last_start = *buffer->shape[axis].constant() - region.extents[axis];
    for (const int64_t value : points.values(start).value_or(Shape())) {
      if (value >= 0 && value <= last_start) continue;
      throw Error(where, "axis {} of `{}`, which has the shape {}, is accessed at {} when `{}` is {}", axis,
                  buffer->name, describe(buffer->shape), value < 0 ? value : value + region.extents[axis] - 1,
                  to_string(start), value)
          .hint("only global tensors have a guard; test the index, or pad the buffer");
    }
  }
}

void check_element(const Element& element, const Points& points, const SourceLocation& where) {
  check_box({element.buffer, element.indices, Shape(element.indices.size(), 1)}, points, where);
}

void follow(const Expr& expr, const Points& points, const SourceLocation& where) {
  if (!expr->reads_memory || points.count == 0) return;
  const Exprs& operands = expr->operands;
  if (expr->op != Op::Select && expr->op != Op::And && expr->op != Op::Or) {
    if (expr->op == Op::Load) check_element(element_of(expr), points, where);
    for (const Expr& operand : operands) follow(operand, points, where);
    return;
  }
  follow(operands[0], points, where);
  follow(operands[1], points.where(expr->op == Op::Or ? negation(operands[0]) : operands[0]), where);
  if (expr->op == Op::Select) follow(operands[2], points.where(negation(operands[0])), where);
}

void follow(const Stmt& stmt, const Points& points, const Var& thread) {
  if (!stmt || points.count == 0) return;
  const SourceLocation& where = stmt.where();
  if (const auto* sequence = stmt.as<Block>()) {
    for (const Stmt& inner : sequence->body) {
      follow(inner, points, thread);
      if (jumps_out(inner) || inner.is<Assume, Assert>()) return;
    }
  } else if (const auto* branch = stmt.as<If>()) {
    follow(branch->condition, points, where);
    follow(branch->then, points.where(branch->condition), thread);
    follow(branch->otherwise, points.where(negation(branch->condition)), thread);
  } else if (const auto* loop = stmt.as<For>()) {
    follow(loop->body, points.within(loop->variable, loop->extent, !jumps_out(loop->body)), thread);
  } else if (const auto* nest = stmt.as<Parallel>()) {
    // Which thread runs an iteration is not known yet.
    Points inside = points;
    std::erase_if(inside.columns, [&](const Column& column) { return same(column.variable, thread); });
    for (size_t axis = 0; axis < nest->axes.size(); ++axis)
      inside = inside.within(nest->axes[axis], nest->extents[axis]);
    follow(nest->body, inside, thread);
  } else if (const auto* team = stmt.as<Team>()) {
    follow(team->body, points.where(both(thread >= team->first, thread < team->first + team->count)), thread);
  } else if (!stmt.is<While>()) {
    visit_fields(stmt, {.expr = [&](const Expr& expr) { follow(expr, points, where); }});
    map_fields(stmt, {.element =
                          [&](const Element& element) {
                            check_element(element, points, where);
                            return element;
                          },
                      .region =
                          [&](const Region& region) {
                            check_box(region, points, where);
                            return region;
                          }});
  }
}

}  // namespace

void refuse_witnessed_overruns(const Launch& launch) {
  Points points = Points().within(launch.thread, launch.threads);
  for (size_t axis = 0; axis < launch.grid.size(); ++axis) {
    points = points.within(launch.blocks[axis], launch.grid[axis].constant() ? launch.grid[axis] : Expr(1));
  }
  follow(launch.body, points, launch.thread);
}

}  // namespace tegula::builder
