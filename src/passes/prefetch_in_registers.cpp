// Runs the loads of a pipelined loop one iteration ahead, into registers, where the target has no asynchronous copy.
//
//   for k < n: copy(A[k], a); rest(k)   =>   copy(A[0], next); for k < n: copy(next, a); copy(A[min(k + 1, n - 1)],
//   next); rest(k)
//
// The last iteration loads its own tile again, which costs far less than a branch around the loads.
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/passes.h"

namespace tegula {
namespace {

constexpr int64_t kMostBytesInThread = 256;

Stmt run_ahead(const Stmt& stmt, const Site& site, Report& report) {
  const For& loop = *stmt.as<For>();
  const SourceLocation& where = stmt.where();
  const Effects effects = effects_of(stmt);
  const Dependence on_loop(loop.body, [&](const Expr& node) {
    return node->op == Op::Load && (effects.clobbers(node->buffer) || node->buffer->scope == Scope::Fragment);
  });
  int64_t room = kMostBytesInThread * site.team.count;
  const auto can_run_ahead = [&](const Copy& copy, const Stmt& source) {
    const Buffer& tensor = root(copy.from.buffer);
    return tensor->scope == Scope::Global && copy.to.buffer->scope == Scope::Shared && !copy.asynchronous &&
           !copy.layout && !tensor->at_address && bits_of(tensor->type) >= 8 && volume(copy.from.extents) > 1 &&
           volume(copy.from.extents) * bytes_of(tensor->type) <= room && !effects.clobbers(tensor) &&
           !on_loop.within(source);
  };

  Stmts first, body, bindings, pending;
  std::vector<std::string> names;
  const auto at = [&](const Expr& iteration) {
    return duplicate(substitute(block({block(bindings), block(pending)}), {{loop.variable, iteration}}));
  };
  // Loads that stand together are all published before any is issued again.
  const auto issue = [&] {
    if (pending.empty()) return;
    first.push_back(at(integer(0, loop.variable->type)));
    body.push_back(at(minimum(loop.variable + 1, loop.extent - 1)));
    pending.clear();
  };
  for (const Stmt& current : statements_of(loop.body)) {
    const auto* copy = current.as<Copy>();
    if (copy && can_run_ahead(*copy, current)) {
      const Buffer& tile = copy->to.buffer;
      const Buffer next =
          make_buffer(tile->name + "_next", copy->from.buffer->type, Scope::Fragment, copy->from.squeezed(), where);
      room -= storage_bytes(next);
      names.push_back(tile->name);
      pending.push_back(current.with(&Copy::to, Region::whole(next)));
      body.push_back(current.with(&Copy::from, Region::whole(next)));
      continue;
    }
    if (!current.is<Let>()) issue();
    if (current.is<Let>() && !on_loop.within(current)) bindings.push_back(current);
    body.push_back(current);
  }
  issue();
  if (names.empty()) return stmt;
  report.schedule.push_back({where, join(names), "one tile ahead", "it waits in registers"});
  return block({when(site.facts.simplify(loop.extent > 0), block(first)), stmt.with(&For::body, block(body))});
}

}  // namespace

Launch prefetch_in_registers(Launch launch, const Context& context) {
  const Target& target = context.target;
  // With no matrix unit to keep busy, the registers are better spent on the sums.
  if (target.has(CopyInstruction::Asynchronous) || target.global_operands || target.units.empty()) return launch;
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* loop = stmt.as<For>();
    const bool is_pipelined = loop && loop->stages > 1 && loop->extent.constant().value_or(2) > 1;
    return is_pipelined && !jumps_out(loop->body) && !contains<Team>(loop->body) ? run_ahead(stmt, site, context.report)
                                                                                 : stmt;
  });
  return launch;
}

}  // namespace tegula
