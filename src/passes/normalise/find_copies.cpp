// Turns a parallel loop that only copies a box between a tensor and a shared tile into a Copy, which the bulk engine
// can make. Masks and clamps go where they are proved to change nothing, or only to repeat the tensor's own bounds.
//
//   parallel i, j: a[i, j] = A[top + i, j] if top + i < M else 0   =>   copy(A[top, 0], a)
#include <algorithm>

#include "analysis/address.h"
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/rings.h"
#include "passes/shared/zero.h"

namespace tegula {
namespace {

/// The box that `element` sweeps, if the loop's axes step through its own in order, one element at a time.
std::optional<Region> swept_box(const Element& element, const Parallel& loop, const Facts& facts) {
  Substitution corner;
  for (const Var& axis : loop.axes) corner.emplace_back(axis, integer(0, axis->type));
  Region box{element.buffer};
  size_t next = 0;
  const auto skip_single = [&] {
    while (next < loop.axes.size() && loop.extents[next].is(1)) ++next;
  };
  for (const Expr& index : element.indices) {
    if (index->reads_memory) return std::nullopt;
    skip_single();
    const Expr simple = facts.simplify(index);
    box.starts.push_back(facts.simplify(substitute(simple, corner)));
    const Expr step = facts.simplify(simple - box.starts.back());
    const bool moves = next < loop.axes.size() && same(step, cast(step->type, loop.axes[next]));
    if (!moves && !step.is(0)) return std::nullopt;
    box.extents.push_back(moves ? loop.extents[next++]->integer : 1);
  }
  skip_single();
  return next == loop.axes.size() && box.extents.back() > 1 ? std::optional(box) : std::nullopt;
}

Stmt as_copy(const Stmt& stmt, Facts facts, const Dependence& on_thread) {
  const Parallel& loop = *stmt.as<Parallel>();
  if (loop.layout || loop.asynchronous) return stmt;
  for (size_t axis = 0; axis < loop.axes.size(); ++axis) facts = facts.within(loop.axes[axis], loop.extents[axis]);
  const auto* mask = loop.body.as<If>();
  const auto* store = (mask && !mask->otherwise ? mask->then : loop.body).as<Store>();
  if (!store) return stmt;
  const bool chooses = store->value->op == Op::Select;
  const Expr& value = chooses ? store->value->operands[1] : store->value;
  if (value->op != Op::Load || value->buffer->base || store->to.buffer->base) return stmt;
  const bool loads = value->buffer->scope == Scope::Global && store->to.buffer->scope == Scope::Shared;
  const bool stores = value->buffer->scope == Scope::Shared && store->to.buffer->scope == Scope::Global;
  if (!loads && !stores) return stmt;

  const Element global = loads ? element_of(value) : store->to;
  const auto hides_only_outside = [&](const Expr& condition) {
    return facts.assuming(is_inside(global)).prove(condition);
  };
  if (mask && !(stores ? hides_only_outside(mask->condition) : facts.prove(mask->condition))) return stmt;
  if (chooses && !facts.prove(store->value->operands[0]) &&
      !(loads && !value->buffer->outside && is_zero(store->value->operands[2]) &&
        hides_only_outside(store->value->operands[0]))) {
    return stmt;
  }
  const auto from = swept_box(element_of(value), loop, facts);
  const auto to = swept_box(store->to, loop, facts);
  if (!from || !to || !facts.prove(is_inside(loads ? store->to : element_of(value)))) return stmt;
  const Stmt copy(Copy{.from = *from, .to = *to, .coalesced_width = loop.coalesced_width}, stmt.where());
  return on_thread.within(copy) ? stmt : copy;
}

/// A load whose rows make a few boxes, as those of an image do in a convolution, as a loop of copies.
Stmt as_copies(const Stmt& stmt, const Facts& facts, const Dependence& on_thread) {
  constexpr int64_t kMostPieces = 8;
  constexpr int64_t kFewestRows = 16;
  const Parallel& loop = *stmt.as<Parallel>();
  const int64_t rows = loop.axes.size() > 1 && is_plain_load(stmt) ? loop.extents[0]->integer : 0;
  for (int64_t pieces = 2; pieces <= kMostPieces && rows % pieces == 0 && rows / pieces >= kFewestRows; pieces *= 2) {
    const Var piece("piece");
    Parallel part = loop;
    part.axes[0] = Var(loop.axes[0]->name);
    part.extents[0] = rows / pieces;
    part.body = substitute(loop.body, {{loop.axes[0], piece * part.extents[0] + part.axes[0]}});
    const Stmt copy = as_copy({part, stmt.where()}, facts.within(piece, pieces), on_thread);
    if (copy.is<Copy>())
      return {For{.variable = piece, .extent = pieces, .body = copy, .unroll = For::kUnrollFully}, stmt.where()};
  }
  return stmt;
}

}  // namespace

Launch find_copies(Launch launch, const Context& context) {
  const Dependence on_thread = Dependence::on_thread(launch);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (!stmt.is<Parallel>()) return stmt;
    const Stmt copy = as_copy(stmt, site.facts, on_thread);
    const bool may_be_bulk = context.target.has(CopyInstruction::Bulk) && std::ranges::any_of(site.loops, is_pipelined);
    return copy.is<Parallel>() && may_be_bulk ? as_copies(stmt, site.facts, on_thread) : copy;
  });
  return launch;
}

}  // namespace tegula
