#include "analysis/effects.h"

#include <algorithm>

namespace tegula {
namespace {

using Kind = Access::Kind;

class Collector {
 public:
  std::vector<Access> accesses;

  void add(Kind kind, const Buffer& buffer) { accesses.push_back({kind, buffer}); }
  void add(Kind kind, const Region& region) {
    accesses.push_back({kind, region.buffer, region.starts, region.extents});
  }
  void add(Kind kind, const Element& element) {
    if (element.placed) return add(kind, element.buffer);
    accesses.push_back({kind, element.buffer, element.indices, Shape(element.indices.size(), 1)});
  }
  void add(Kind kind, const std::vector<Buffer>& buffers) {
    for (const Buffer& buffer : buffers) add(kind, buffer);
  }
  template <class From, class To>
  void move(const From& from, const To& to, bool reads_old = false) {
    add(Kind::Read, from);
    if (reads_old) add(Kind::Read, to);
    add(Kind::Write, to);
  }
  void add_loads(const Expr& expr) {
    walk_loads(expr, [&](const Expr& node) { add(Kind::Read, element_of(node)); });
  }

  void add_tile_operation(const Stmt& stmt) {
    if (const auto* copy = stmt.as<Copy>()) {
      move(copy->from, copy->to);
    } else if (const auto* fill = stmt.as<Fill>()) {
      add(Kind::Write, fill->to);
    } else if (const auto* gemm = stmt.as<Gemm>()) {
      add(Kind::Read, gemm->a);
      move(gemm->b, gemm->c, !gemm->clear.is(1));
    } else if (const auto* reduce = stmt.as<Reduce>()) {
      move(reduce->from, reduce->to, !reduce->clear);
    } else if (const auto* scan = stmt.as<Scan>()) {
      move(scan->from, scan->to);
    } else if (const auto* partial = stmt.as<Combine>()) {
      move(partial->buffer, partial->buffer);
    } else if (const auto* step = stmt.as<RingStep>()) {
      // Awaiting a slot gives the tiles new contents, and releasing it takes them away.
      move(step->cursor, step->cursor);
      add(Kind::Write, step->tiles);
    }
  }

  void add_instruction(const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) {
      add(Kind::Write, store->to);
    } else if (const auto* atomic = stmt.as<Atomic>()) {
      add(Kind::Atomic, atomic->at);
    } else if (const auto* update = stmt.as<Update>()) {
      move(update->to, update->to);
    } else if (const auto* wait = stmt.as<Wait>()) {
      move(wait->reads, wait->writes);
    } else if (const auto* fence = stmt.as<Fence>()) {
      add(Kind::Read, fence->registers);
    } else if (const auto* vector = stmt.as<Move>()) {
      move(vector->from, vector->to, vector->adds);
    } else if (const auto* bulk = stmt.as<BulkMove>()) {
      add(bulk->barrier ? Kind::Read : Kind::Write, bulk->tensor);
      add(bulk->barrier ? Kind::Write : Kind::Read, bulk->shared);
    } else if (const auto* multiply = stmt.as<MatrixMultiply>()) {
      add(Kind::Read, multiply->a.start);
      move(multiply->b.start, multiply->c, true);
      if (multiply->addend) add(Kind::Read, *multiply->addend);
    } else if (const auto* fill = stmt.as<MatrixFill>()) {
      add(Kind::Write, fill->tile);
    } else if (const auto* in = stmt.as<MatrixLoad>()) {
      move(in->start.buffer, in->tile);
    } else if (const auto* out = stmt.as<MatrixStore>()) {
      move(out->tile, out->start.buffer);
    }
  }
};

void record(const std::vector<Access>& accesses, Effects& effects) {
  for (const Access& access : accesses) {
    if (access.kind != Kind::Write) effects.reads.insert(root(access.buffer));
    if (access.kind != Kind::Read) effects.writes.insert(root(access.buffer));
  }
}

/// Whether an atomic runs outside every Parallel, where each thread performs it.
bool counts_threads(const Stmt& stmt) {
  bool found = stmt.is<Atomic>();
  if (!stmt.is<Parallel>()) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found |= counts_threads(inner); }});
  return found;
}

}  // namespace

bool Effects::clobbers(const Buffer& buffer) const {
  const Buffer& owner = root(buffer);
  if (writes.contains(owner)) return true;
  const auto loose = [](const Buffer& other) { return other->may_overlap || other->at_address; };
  return loose(owner) && std::ranges::any_of(writes, loose);
}

bool Effects::clobbers_in_place(const Buffer& buffer) const {
  const Buffer& owner = root(buffer);
  const auto may_equal = [](const Expr& a, const Expr& b) { return !a.constant() || !b.constant() || same(a, b); };
  return clobbers(owner) || std::ranges::any_of(writes, [&](const Buffer& other) {
           return owner->scope == Scope::Global && other->scope == Scope::Global &&
                  bytes_of(owner->type) == bytes_of(other->type) &&
                  std::ranges::equal(owner->shape, other->shape, may_equal);
         });
}

bool Effects::conflicts(const Effects& other) const {
  const auto hits = [](const Effects& writer, const BufferSet& buffers) {
    return std::ranges::any_of(buffers, [&](const Buffer& buffer) { return writer.clobbers(buffer); });
  };
  return hits(*this, other.reads) || hits(*this, other.writes) || hits(other, reads);
}

void Effects::add(const Effects& other) {
  reads.insert(other.reads.begin(), other.reads.end());
  writes.insert(other.writes.begin(), other.writes.end());
}

std::vector<Access> own_accesses(const Stmt& stmt) {
  Collector collector;
  visit_fields(stmt, {.expr = [&](const Expr& expr) { collector.add_loads(expr); }});
  collector.add_instruction(stmt);
  collector.add_tile_operation(stmt);
  return std::move(collector.accesses);
}

Effects effects_of(const Stmt& stmt) {
  Effects effects;
  walk(stmt, [&](const Stmt& inner) { record(own_accesses(inner), effects); });
  return effects;
}

Effects effects_of(const Expr& expr) {
  Collector collector;
  collector.add_loads(expr);
  Effects effects;
  record(collector.accesses, effects);
  return effects;
}

bool names_threads(const Launch& launch) {
  return uses(launch.body, launch.thread) || counts_threads(launch.body) || any_of(launch.body, [](const Stmt& stmt) {
           const auto* barrier = stmt.as<Barrier>();
           return stmt.is<Shuffle, Team, Arrive, AwaitPhase, MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply>() ||
                  (barrier && barrier->span == Barrier::Span::Grid);
         });
}

}  // namespace tegula
