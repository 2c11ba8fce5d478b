// Gives a variable that differs between threads a twin, for the reads at which they all agree on it.
//
//   parallel j: { t = X[j]; ... }; t = 5; S[0] += t   =>   ...; twin = 5; S[0] += twin
//
// Whether a variable differs between threads is decided for the whole of its life, and a store that all threads agree
// on must run only once. Runs before `normalise_loops`, which sees to that.
#include "analysis/dependence.h"
#include "analysis/values.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

using ValueStep = VariableValues::Step;

Buffer another_like(const Buffer& variable) {
  return changed(variable, [](BufferNode&) {});
}

/// Rebuilds `body` with each read taken from the buffer that `source` gives for its value, and then through `change`.
Stmt redirect_reads(const Stmt& body, const VariableValues& flow, const std::function<Buffer(size_t)>& source,
                    const std::function<Stmt(const Stmt&, const ValueStep&)>& change) {
  auto next = flow.steps.begin();
  const std::function<Stmt(const Stmt&)> visit = [&](const Stmt& stmt) {
    const ValueStep& step = *next++;
    const auto in_load = [&](const Expr& node) {
      const auto read = step.reads.find(node->buffer);
      return read == step.reads.end() ? node : load({source(read->second), node->operands});
    };
    const Stmt rebuilt =
        map_fields(stmt, {.stmt = visit, .expr = [&](const Expr& expr) { return rewrite_loads(expr, in_load); }});
    return stmt.is<Block>() ? rebuilt : change(rebuilt, step);
  };
  return visit(body);
}

/// For each value, whether all threads agree on it. That is asked of a launch in which each has a buffer of its own.
std::vector<bool> agreed_values(Launch launch, const VariableValues& flow) {
  std::vector<Buffer> names;
  std::map<Buffer, Stmts, BufferOrder> allocations;
  for (const VariableValues::Value& value : flow.values) {
    allocations[value.variable].emplace_back(Allocate{names.emplace_back(another_like(value.variable))}, launch.where);
  }
  const auto in_own_names = [&](const Stmt& stmt, const ValueStep& step) {
    if (const auto* allocate = stmt.as<Allocate>()) return block({stmt, block(allocations[allocate->buffer])});
    if (step.written) return stmt.with(&Store::to, Element{names[*step.written], {0}});
    Stmts meetings;  // On both sides, so that the analysis finds them in its first round.
    for (const size_t meeting : step.meetings) {
      for (const size_t source : flow.values[meeting].sources) {
        meetings.emplace_back(Store{{names[meeting], {0}}, load({names[source], {0}})}, stmt.where());
      }
    }
    return block({block(meetings), stmt, block(meetings)});
  };
  launch.body = redirect_reads(
      launch.body, flow, [&](size_t value) { return names[value]; }, in_own_names);
  const Dependence on_thread = Dependence::on_thread(launch);
  std::vector<bool> agreed(names.size());
  for (size_t value = 0; value < names.size(); ++value) agreed[value] = !on_thread.of(names[value]);
  return agreed;
}

}  // namespace

Launch split_variables(Launch launch, const Context& /*context*/) {
  BufferSet variables = plain_variables(launch.body);
  if (variables.empty()) return launch;
  const Dependence on_thread = Dependence::on_thread(launch);
  std::erase_if(variables, [&](const Buffer& variable) { return !on_thread.of(variable); });
  if (variables.empty()) return launch;

  const VariableValues flow(launch.body, std::move(variables));
  const std::vector<bool> agreed = agreed_values(launch, flow);
  BufferMap twins;
  std::vector<size_t> agreed_reads, other_reads;
  for (const ValueStep& step : flow.steps) {
    for (const auto& [variable, value] : step.reads) {
      (agreed[value] ? agreed_reads : other_reads).push_back(value);
      if (agreed[value] && !twins.contains(variable)) twins[variable] = another_like(variable);
    }
  }
  const std::vector<bool> for_twin = flow.flowing_into(agreed_reads);
  const std::vector<bool> for_itself = flow.flowing_into(other_reads);

  const auto source = [&](size_t value) {
    return agreed[value] ? twins.at(flow.values[value].variable) : flow.values[value].variable;
  };
  launch.body = redirect_reads(launch.body, flow, source, [&](const Stmt& stmt, const ValueStep& step) {
    if (const auto* allocate = stmt.as<Allocate>(); allocate && twins.contains(allocate->buffer)) {
      return block({stmt, stmt.with(&Allocate::buffer, twins.at(allocate->buffer))});
    }
    if (!step.written || !for_twin[*step.written]) return stmt;
    const Element twin{source(*step.written), {0}};
    const Stmt kept = for_itself[*step.written] ? stmt.with(&Store::value, load(twin)) : Stmt();
    return block({stmt.with(&Store::to, twin), kept});
  });
  return launch;
}

}  // namespace tegula
