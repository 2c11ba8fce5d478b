#include "analysis/effects.h"

#include <algorithm>

#include "analysis/shares.h"
#include "ir/dispatch.h"
#include "ir/traits.h"

namespace tegula {
namespace {

using Kind = Access::Kind;

template <class Node, class... Nodes>
constexpr bool kIsAnyOf = (std::is_same_v<Node, Nodes> || ...);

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

  // What each node accesses apart from the loads in its expressions. There is no default, so none can be forgotten.
  template <class Node>
  requires kIsAnyOf<Node, Block, Let, Allocate, If, For, While, Jump, Shuffle, Print, Assert, Assume, Parallel,
                    StagedStore, Team, Barrier, Arrive, AwaitPhase, Commit, GridDependency, ClusterStep>
  void of(const Node& /*node*/) {}
  void of(const Store& store) { add(Kind::Write, store.to); }
  /// Every block runs the same program, so what it sends it may also receive.
  void of(const Send& send) { add(Kind::Write, send.to.buffer); }
  void of(const Atomic& atomic) { add(Kind::Atomic, atomic.at); }
  void of(const Foreign& call) {
    for (const Foreign::Argument& argument : call.arguments) {
      if (!argument.start) continue;
      add(Kind::Read, argument.start->buffer);
      if (argument.writes) add(Kind::Write, argument.start->buffer);
    }
    if (call.result) add(Kind::Write, *call.result);
  }
  void of(const Copy& copy) { move(copy.from, copy.to); }
  void of(const BulkCopy& copy) { move(copy.from, copy.to); }
  void of(const Fill& fill) { add(Kind::Write, fill.to); }
  void of(const Gemm& gemm) {
    add(Kind::Read, gemm.a);
    if (gemm.pattern) add(Kind::Read, *gemm.pattern);
    for (const Gemm::Scales& scales : gemm.scales) add(Kind::Read, scales.codes);
    move(gemm.b, gemm.c, !gemm.clear.is(1));
  }
  void of(const TensorCopy& copy) { copy.stores ? move(copy.fragment, copy.tile) : move(copy.tile, copy.fragment); }
  void of(const TensorSpread& spread) { move(spread.from.buffer, spread.to.buffer); }
  void of(const Reduce& reduce) { move(reduce.from, reduce.to, !reduce.clear); }
  void of(const Scan& scan) { move(scan.from, scan.to); }
  void of(const Update& update) { move(update.to, update.to); }
  void of(const Combine& partial) { move(partial.buffer, partial.buffer); }
  /// Awaiting a slot gives the tiles new contents, and releasing it takes them away.
  void of(const RingStep& step) {
    move(step.cursor, step.cursor);
    add(Kind::Write, step.tiles);
  }
  void of(const Wait& wait) { move(wait.reads, wait.writes); }
  void of(const Fence& fence) { add(Kind::Read, fence.registers); }
  void of(const Move& vector) {
    // The user's own matrix move names only the start of each row.
    const auto reach = [](const Element& start) {
      const int64_t row = Placement::kChunkBytes / bytes_of(start.buffer->type);
      if (start.placed || start.buffer->shape.back()->integer % row != 0) return Region{start.buffer};
      Shape extents(start.indices.size(), 1);
      extents.back() = row;
      return Region{start.buffer, start.indices, extents};
    };
    move(reach(vector.from), reach(vector.to), vector.adds);
  }
  void of(const BulkMove& bulk) {
    add(bulk.barrier ? Kind::Read : Kind::Write, bulk.tensor);
    add(bulk.barrier ? Kind::Write : Kind::Read, bulk.shared);
  }
  void of(const TensorMove& part) { part.stores ? move(part.registers, part.cells) : move(part.cells, part.registers); }
  void of(const FreeTensors& free) { add(Kind::Read, free.slot); }
  void of(const MatrixFill& fill) { add(Kind::Write, fill.tile); }
  void of(const MatrixLoad& in) { move(in.start.buffer, in.tile); }
  void of(const MatrixStore& out) { move(out.tile, out.start.buffer); }
  void of(const MatrixMultiply& multiply) {
    add(Kind::Read, multiply.a.start);
    move(multiply.b.start, multiply.c, true);
    if (multiply.pattern) add(Kind::Read, *multiply.pattern);
    for (const Element& word : multiply.scales) add(Kind::Read, word);
    if (multiply.addend) add(Kind::Read, *multiply.addend);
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
  dispatch(stmt, [&](const auto& node) { collector.of(node); });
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
  return uses(launch.body, launch.thread) || counts_threads(launch.body) ||
         any_of(launch.body, [](const Stmt& stmt) { return traits_of(stmt).names_threads; }) ||
         std::ranges::any_of(shares_in(launch), &Share::is_kept);
}

}  // namespace tegula
