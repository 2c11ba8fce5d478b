#include "analysis/liveness.h"

#include <algorithm>

#include "analysis/effects.h"

namespace tegula {
namespace {

/// What may happen first to a buffer's contents. Lost means on every path.
enum class Fate : uint8_t { Kept, Read, Lost };

Fate fate(const Stmt& stmt, const Buffer& buffer);

/// `may_jump` says whether control may have left before a statement, which then cannot be counted on to overwrite.
Fate fate_in_sequence(const Stmts& body, size_t first, const Buffer& buffer, bool& may_jump) {
  for (size_t index = first; index < body.size(); ++index) {
    const Fate found = fate(body[index], buffer);
    if (found == Fate::Read) return found;
    if (found == Fate::Lost) return may_jump ? Fate::Kept : found;
    may_jump = may_jump || jumps_out(body[index]);
  }
  return Fate::Kept;
}

Fate fate(const Stmt& stmt, const Buffer& buffer) {
  if (const auto* sequence = stmt.as<Block>()) {
    bool may_jump = false;
    return fate_in_sequence(sequence->body, 0, buffer, may_jump);
  }
  bool read = std::ranges::any_of(own_accesses(stmt), [&](const Access& access) {
    return access.kind != Access::Kind::Write && root(access.buffer) == buffer;
  });
  int losing = 0;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) {
                 const Fate found = fate(inner, buffer);
                 read = read || found == Fate::Read;
                 losing += found == Fate::Lost ? 1 : 0;
               }});
  if (read) return Fate::Read;
  return overwritten_by(stmt) == buffer || (stmt.is<If>() && losing == 2) ? Fate::Lost : Fate::Kept;
}

/// The fate of the contents from `point` to the end of `stmt`; empty if `point` is not in it.
std::optional<Fate> fate_after(const Stmt& stmt, const Stmt& point, const Buffer& buffer, bool& may_jump) {
  if (stmt.id() == point.id()) return Fate::Kept;
  std::optional<Fate> found;
  size_t visited = 0;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) {
                 if (found) return;
                 found = fate_after(inner, point, buffer, may_jump);
                 ++visited;
               }});
  if (found != Fate::Kept) return found;
  if (const auto* sequence = stmt.as<Block>()) return fate_in_sequence(sequence->body, visited, buffer, may_jump);
  if (!stmt.is<For, While>()) return found;
  may_jump = false;
  const bool new_block = stmt.is<For>() && stmt.as<For>()->kind == For::Kind::Blocks;
  return !new_block && fate(stmt, buffer) == Fate::Read ? Fate::Read : Fate::Kept;
}

Buffer overwritten_by_loop(const Parallel& loop) {
  for (const Stmt& stmt : statements_of(loop.body)) {
    const auto* store = stmt.as<Store>();
    if (!store || store->to.buffer->base || store->to.placed) continue;
    Exprs unused(loop.axes.begin(), loop.axes.end());
    bool covers = store->to.buffer->scope != Scope::Global && store->to.buffer->scope != Scope::Local;
    for (size_t axis = 0; covers && axis < store->to.indices.size(); ++axis) {
      const Expr& extent = store->to.buffer->shape[axis];
      const auto match = std::ranges::find(unused, store->to.indices[axis].get(), &Expr::get);
      covers = match == unused.end() ? extent.is(1) : same(loop.extents[match - unused.begin()], extent);
      if (match != unused.end()) *match = Expr();
    }
    const auto runs = [](const Expr& extent) { return extent.constant() > 0; };
    if (covers && std::ranges::all_of(loop.extents, runs)) return store->to.buffer;
  }
  return nullptr;
}

}  // namespace

Buffer overwritten_by(const Stmt& stmt) {
  if (const auto* loop = stmt.as<Parallel>()) return overwritten_by_loop(*loop);
  const Region* to = stmt.is<Copy>() ? &stmt.as<Copy>()->to : stmt.is<Fill>() ? &stmt.as<Fill>()->to : nullptr;
  if (const auto* gemm = stmt.as<Gemm>(); gemm && gemm->clear.is(1)) to = &gemm->c;
  return to && to->is_whole() && !to->buffer->base && to->buffer->scope != Scope::Global ? to->buffer : nullptr;
}

Buffer cleared_by(const Stmt& stmt) {
  const auto* fill = stmt.as<Fill>();
  const bool zero = fill && (fill->value.is(0) || (fill->value->op == Op::Real && fill->value->real == 0));
  return zero ? overwritten_by(stmt) : nullptr;
}

bool reads_old_contents(const Stmt& stmt, const Buffer& buffer) { return fate(stmt, buffer) == Fate::Read; }

bool is_live_after(const Stmt& body, const Stmt& point, const Buffer& buffer) {
  bool may_jump = false;
  return fate_after(body, point, buffer, may_jump).value_or(Fate::Read) == Fate::Read;
}

bool uses_definitions_of(const Expr& expr, const Stmt& stmt) {
  return any_of(stmt, [&](const Stmt& inner) {
    bool found = false;
    visit_fields(inner, {.definition = [&](const Var& variable) { found = found || uses(expr, variable); }});
    return found;
  });
}

bool jumps_out(const Stmt& stmt) {
  bool found = stmt.is<Jump>();
  if (!stmt.is<For, While>()) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found |= jumps_out(inner); }});
  return found;
}

}  // namespace tegula
