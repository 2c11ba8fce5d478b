#include "passes/cost/effort.h"

#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/cost/trips.h"

namespace tegula {
namespace {

double operations_in(const Expr& expr) {
  constexpr double kFunction = 8;
  if (expr->op == Op::Load || expr->operands.empty()) return 0;
  double count = expr->op == Op::Call || expr->op == Op::Divide ? kFunction : 1;
  for (const Expr& operand : expr->operands) count += operations_in(operand);
  return count;
}

/// Adds `times` runs of a statement in a Parallel.
void add_iterations(const Stmt& stmt, double times, const Target::Rates& rates, Effort& effort) {
  double operations = operations_of(stmt);
  for (const Access& access : own_accesses(stmt)) {
    const double bytes = bytes_of(access.buffer->type);
    if (access.buffer->scope == Scope::Shared) operations += bytes / 2;
    if (access.buffer->scope == Scope::Global)
      effort.memory += times * bytes / static_cast<double>(rates.memory_bytes_per_cycle);
  }
  effort.arithmetic += times * operations / static_cast<double>(rates.operations_per_cycle);
  if (stmt.is<For, While>()) times *= static_cast<double>(trips(stmt));
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { add_iterations(inner, times, rates, effort); }});
}

}  // namespace

void Effort::add(const Effort& other, double times) {
  matrix += other.matrix * times;
  arithmetic += other.arithmetic * times;
  memory += other.memory * times;
  barriers += other.barriers * times;
  asynchronous = asynchronous || other.asynchronous;
}

double operations_of(const Stmt& stmt) {
  constexpr double kMove = 0.25;
  if (const auto* update = stmt.as<Update>()) return operations_in(update->value) + 1;
  if (const auto* store = stmt.as<Store>()) return operations_in(store->value) + kMove;
  return stmt.is<Let>() ? operations_in(stmt.as<Let>()->value) + kMove : 0;
}

Effort effort_of(const Stmt& stmt, const Target& target) {
  Effort effort;
  if (const auto* gemm = stmt.as<Gemm>()) {
    // A unit that takes its operands from registers reaches about this part of the peak.
    constexpr double kThroughRegisters = 0.6;
    const int64_t depth = gemm->k() / (gemm->packed ? 2 : 1);
    effort.asynchronous = gemm->unit->asynchronous;
    effort.matrix = static_cast<double>(gemm->m() * gemm->n() * depth * bytes_of(gemm->a.buffer->type)) /
                    static_cast<double>(target.rates.product_bytes_per_cycle) /
                    (effort.asynchronous ? 1 : kThroughRegisters);
  } else if (stmt.is<Combine>()) {
    // Its shuffles wait for one another about as long as two barriers would.
    effort.barriers = 4;
  } else if (stmt.is<Parallel, Copy, Fill>()) {
    const Stmt loop = stmt.is<Parallel>() ? stmt : as_parallel(stmt);
    const Parallel& node = *loop.as<Parallel>();
    add_iterations(node.body, static_cast<double>(volume(constant_extents(node).value())), target.rates, effort);
    const auto* copy = stmt.as<Copy>();
    if (copy && copy->from.buffer->scope == Scope::Global && copy->to.buffer->scope == Scope::Shared)
      effort.arithmetic = 0;
  }
  return effort;
}

Effort total_effort(const Stmt& stmt, const Target& target) {
  Effort effort = effort_of(stmt, target);
  const double times = stmt.is<For, While>() ? static_cast<double>(trips(stmt)) : 1;
  if (stmt && !stmt.is<Parallel>())
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { effort.add(total_effort(inner, target), times); }});
  return effort;
}

}  // namespace tegula
