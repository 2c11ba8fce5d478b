// Lets long rows that start between two vectors move as vectors all the same, apart from a head and a tail.
//
// If a row's head has `h` elements before the first boundary, iteration `p` of each loop along it takes element `p +
// h`, and the last `h` iterations take the head. Every run of iterations but the last is then aligned. Fragments are
// still indexed by `p`, so all the loops that share one must turn by the same amount.
#include <algorithm>

#include "analysis/definitions.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "passes/normalise/row_families.h"

namespace tegula {
namespace {

class Rotator {
 public:
  Rotator(const RowFamily& family, int threads, const Program& program)
      : vector_(family.vector), threads_(threads), workspaces_(program.workspaces.begin(), program.workspaces.end()) {
    for (const Buffer& fragment : family.fragments) pad(fragment);
  }

  Stmt rotate(RowLoop row) {
    const Stmt loads = load_first(row);
    return block({loads, turned(row.loop, row.head, row.touches_tensors, row.original.where())});
  }

 private:
  static constexpr int64_t kMostLoadedBytes = 256;  ///< For each thread.

  /// Gives the loads along the row loops of their own, which convert nothing, and makes `row` read their fragments. A
  /// thread would otherwise wait for each vector inside the branch that loads it, before it asked for the next.
  Stmt load_first(RowLoop& row) {
    const Stmt body = row.loop.body;
    const bool is_plain_copy = body.is<Store>() && body.as<Store>()->value->op == Op::Load;
    if (is_plain_copy) return {};
    const SourceLocation& where = row.original.where();
    const Effects effects = effects_of(body);
    const Definitions in_body(body);
    const Exprs own(row.loop.axes.begin(), row.loop.axes.end());
    const Shape shape = constant_extents(row.loop).value();
    const auto can_move = [&](const Expr& node) {
      const Buffer& tensor = root(node->buffer);
      return !effects.clobbers(tensor) && !workspaces_.contains(tensor) && !in_body.are_used_by(node);
    };
    int64_t room = kMostLoadedBytes * threads_;
    std::map<Expr, Expr, ExprOrder> loaded;
    Stmts loops;
    bool is_any_left =
        std::ranges::any_of(effects.writes, [](const Buffer& one) { return one->scope == Scope::Global; });
    row.loop.body = rewrite_exprs(body, [&](const Expr& node) {
      if (node->op != Op::Load || node->buffer->scope != Scope::Global || !uses(node, own.back())) return node;
      if (loaded.contains(node)) return loaded.at(node);
      const int64_t bytes = volume(shape) * bytes_of(node->type);
      is_any_left = is_any_left || bytes > room || !can_move(node);
      if (bytes > room || !can_move(node)) return node;
      room -= bytes;
      const Element held{make_buffer(node->buffer->name + "_row", node->type, Scope::Fragment, shape, where), own};
      pad(held.buffer);
      Parallel alone = row.loop;
      alone.body = assign(held, node, where);
      loops.push_back(duplicate(turned(alone, row.head, true, where)));
      return loaded[node] = load(held);
    });
    row.touches_tensors = row.touches_tensors && is_any_left;
    return block(loops);
  }

  void pad(const Buffer& fragment) {
    padded_[fragment] =
        changed(fragment, [&](BufferNode& node) { node.shape.back() = round_up(node.shape.back()->integer, vector_); });
  }

  /// The loop with its last axis turned by `head`, and as long as its padded fragments.
  Stmt turned(Parallel loop, const Expr& head, bool touches_tensors, const SourceLocation& where) const {
    const Var column = loop.axes.back();
    const Var position(column->name, column->type);
    const int64_t width = loop.extents.back()->integer, positions = round_up(width, vector_);
    const Stmt body = rewrite_elements(loop.body, [&](Element element) {
      if (!padded_.contains(element.buffer)) return element;
      element.buffer = padded_.at(element.buffer);
      element.indices.back() = position;
      return element;
    });
    const auto at = [&](const Expr& index) {
      const Stmt moved = duplicate(substitute(body, {{column, index}}));
      return positions == width ? moved : when(index < width, moved);
    };
    const Expr ahead = position + cast(column->type, head);
    const Stmt wrapped = at(select(ahead < positions, ahead, ahead - positions));
    loop.body = touches_tensors ? when(position < positions - vector_, at(ahead), wrapped) : wrapped;
    loop.axes.back() = position;
    loop.extents.back() = positions;
    loop.coalesced_width = touches_tensors ? static_cast<int>(vector_) : 0;
    return {std::move(loop), where};
  }

  int64_t vector_;
  int threads_;
  BufferSet workspaces_;  ///< The simulator would take an early read of one for a read of what nothing wrote.
  BufferMap padded_;
};

}  // namespace

Launch rotate_rows(Launch launch, const Context& context) {
  if (!context.target.has(CopyInstruction::Vector)) return launch;
  const std::vector<RowFamily> families = find_row_families(launch, context);
  if (families.empty() || names_threads(launch)) return launch;
  std::map<const void*, Stmt> replacements;
  for (const RowFamily& family : families) {
    Rotator rotator(family, launch.threads, context.program);
    for (const RowLoop& row : family.loops) {
      replacements[row.original.id()] = rotator.rotate(row);
      if (!row.touches_tensors) continue;
      context.report.schedule.push_back({row.original.where(), "rows", "vectors between a head and a tail",
                                         text("they start at no multiple of {} elements", family.vector)});
    }
  }
  const std::function<Stmt(const Stmt&)> replace = [&](const Stmt& stmt) {
    return replacements.contains(stmt.id()) ? replacements.at(stmt.id()) : map_fields(stmt, {.stmt = replace});
  };
  launch.body = replace(launch.body);
  return launch;
}

}  // namespace tegula
