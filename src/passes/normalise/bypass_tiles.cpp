// Takes out of the way the shared tiles that would keep a pipelined loop's loads from running ahead.
//
// A small table that is copied in once is read from its tensor instead, wherever it only steers the block. A producer
// team can then work out its offsets alone. And a load that is overwritten before anything reads it is dropped.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/in_place_calls.h"

namespace tegula {
namespace {

bool loads_tile(const Stmt& stmt) {
  const auto* copy = stmt.as<Copy>();
  return copy && copy->from.buffer->scope == Scope::Global && copy->to.buffer->scope == Scope::Shared;
}

Stmt read_tables_in_place(const Stmt& body, const Context& context) {
  std::map<Buffer, int, BufferOrder> writers;
  walk(body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) writers[root(access.buffer)] += access.kind != Access::Kind::Read;
  });
  Effects effects = effects_of(body);
  effects.writes.merge(overwritten_inputs(effects, context));
  std::map<Buffer, Region, BufferOrder> sources;
  const auto from_tensor = [&](const Expr& node) {
    const auto source = sources.find(node->buffer);
    if (source == sources.end()) return node;
    Exprs at;
    for (size_t axis = 0; axis < node->operands.size(); ++axis) {
      if (!node->buffer->shape[axis].is(1)) at.push_back(node->operands[axis]);
    }
    return load(source->second.at(at));
  };
  const std::function<Stmt(const Stmt&)> redirect = [&](const Stmt& stmt) {
    if (stmt.is<Parallel>()) return stmt;
    return map_fields(stmt,
                      {.stmt = redirect, .expr = [&](const Expr& expr) { return rewrite_loads(expr, from_tensor); }});
  };
  Stmts parts = statements_of(body);
  for (Stmt& part : parts) {
    if (!sources.empty()) part = redirect(part);
    const auto* copy = loads_tile(part) ? part.as<Copy>() : nullptr;
    if (copy && is_integer(copy->to.buffer->type) && copy->from.buffer->type == copy->to.buffer->type &&
        overwritten_by(part) && writers[copy->to.buffer] == 1 && !effects.clobbers(copy->from.buffer) &&
        std::ranges::none_of(copy->from.starts, [](const Expr& start) { return start->reads_memory; })) {
      sources.emplace(copy->to.buffer, copy->from);
    }
  }
  return block(parts);
}

}  // namespace

Launch bypass_tiles(Launch launch, const Context& context) {
  // Liveness follows program order, which teams that run side by side do not keep.
  if (!any_of(launch.body, is_pipelined) || names_threads(launch) || any_of(launch.body, waits_for_others))
    return launch;
  launch.body = read_tables_in_place(launch.body, context);
  const Liveness liveness(launch.body);
  const std::function<Stmt(const Stmt&)> drop_dead = [&](const Stmt& stmt) {
    if (loads_tile(stmt)) return liveness.is_live_after(stmt, root(stmt.as<Copy>()->to.buffer)) ? stmt : Stmt();
    return stmt.is<Parallel>() ? stmt : map_fields(stmt, {.stmt = drop_dead});
  };
  launch.body = drop_dead(launch.body);
  return launch;
}

}  // namespace tegula
