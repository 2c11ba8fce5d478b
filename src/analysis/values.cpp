#include "analysis/values.h"

#include "analysis/effects.h"

namespace tegula {

size_t VariableValues::add_value(const Buffer& variable, std::vector<size_t> sources) {
  values.push_back({variable, std::move(sources)});
  return held_[variable] = values.size() - 1;
}

/// Makes each of these variables hold a new meeting of values, the present one among them.
VariableValues::Held VariableValues::open_meetings(const BufferSet& variables, size_t step) {
  Held meetings;
  for (const Buffer& variable : variables) {
    if (!held_.contains(variable)) continue;
    steps[step].meetings.push_back(meetings[variable] = add_value(variable, {held_.at(variable)}));
  }
  return meetings;
}

void VariableValues::meet(const Held& meetings) {
  for (const auto& [variable, meeting] : meetings) values[meeting].sources.push_back(held_.at(variable));
}

void VariableValues::hold(const Held& held) {
  for (const auto& [variable, value] : held) held_[variable] = value;
}

void VariableValues::follow(const Stmt& stmt) {
  if (!stmt) return;
  const size_t step = steps.size();
  steps.emplace_back();
  const bool repeats = stmt.is<For, While, Parallel, Team>();  // Perhaps no times, in some threads.
  if (repeats) loops_.push_back(open_meetings(effects_of(stmt).writes, step));
  const auto note = [&](const Expr& node) {
    if (held_.contains(node->buffer)) steps[step].reads[node->buffer] = held_.at(node->buffer);
  };
  visit_fields(stmt, {.expr = [&](const Expr& expr) { walk_loads(expr, note); }});

  if (const auto* branch = stmt.as<If>()) return follow_sides(*branch, stmt);
  if (const auto* allocate = stmt.as<Allocate>(); allocate && variables_.contains(allocate->buffer)) {
    add_value(allocate->buffer);
  } else if (const auto* store = stmt.as<Store>(); store && held_.contains(store->to.buffer)) {
    const Buffer& variable = store->to.buffer;
    const bool keeps_rest = !same(variable->shape, Exprs{1});
    steps[step].written = add_value(variable, keeps_rest ? std::vector{held_.at(variable)} : std::vector<size_t>());
  } else if (stmt.is<Jump>()) {
    meet(loops_.back());
  }
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { follow(inner); }});
  if (!repeats) return;
  meet(loops_.back());
  const bool runs_to_its_end = stmt.is<For>() && stmt.as<For>()->extent.constant() > 0 && !contains<Jump>(stmt);
  if (!runs_to_its_end) hold(loops_.back());
  loops_.pop_back();
}

void VariableValues::follow_sides(const If& branch, const Stmt& stmt) {
  const size_t step = steps.size() - 1;
  const BufferSet written = effects_of(stmt).writes;
  const Held before = open_meetings(written, step);
  follow(branch.then);
  const Held after = open_meetings(written, step);
  hold(before);
  follow(branch.otherwise);
  meet(after);
  hold(after);
}

std::vector<bool> VariableValues::flowing_into(std::vector<size_t> wanted) const {
  std::vector<bool> found(values.size());
  while (!wanted.empty()) {
    const size_t value = wanted.back();
    wanted.pop_back();
    if (!found[value]) wanted.insert(wanted.end(), values[value].sources.begin(), values[value].sources.end());
    found[value] = true;
  }
  return found;
}

BufferSet plain_locals(const Stmt& body) {
  BufferSet variables;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* allocate = stmt.as<Allocate>()) {
      const Buffer& buffer = allocate->buffer;
      if (buffer->scope == Scope::Local) variables.insert(buffer);
      return;
    }
    if (variables.empty()) return;
    const auto in_load = [&](const Expr& node) {
      if (node->buffer->base) variables.erase(root(node->buffer));
    };
    const auto in_field = [&](const Buffer& buffer) {
      if (buffer->base || !stmt.is<Store>()) variables.erase(root(buffer));
    };
    visit_fields(stmt, {.expr = [&](const Expr& expr) { walk_loads(expr, in_load); }, .buffer = in_field});
  });
  return variables;
}

BufferSet plain_variables(const Stmt& body) {
  BufferSet variables = plain_locals(body);
  std::erase_if(variables, [](const Buffer& local) { return !same(local->shape, Exprs{1}); });
  return variables;
}

}  // namespace tegula
