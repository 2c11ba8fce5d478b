// Keeps 4-bit elements two to a byte in shared memory, and writes whole bytes where a loop sets both halves.
//
//   parallel j in 64: t[j] = f(j)   =>   parallel j in 32: bytes[j] = code(f(2j)) | code(f(2j + 1)) << 4
//
// Any other store to half a byte takes two atomics, so a tile that needs such stores is packed only if memory is short.
// One that a GEMM, a reduction or a scan works on stays in its wider type. Runs before anything counts shared memory or
// looks for copies, which these loops then are.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/packed.h"
#include "analysis/spans.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// For each shared tile that can be packed, the bytes that take its place.
BufferMap packable_tiles(const Stmt& body) {
  BufferSet tiles = buffers_in(body);
  std::erase_if(tiles,
                [](const Buffer& tile) { return !tile->narrowed || tile->scope != Scope::Shared || tile->order; });
  if (tiles.empty()) return {};
  walk(body, [&](const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (stmt.is<Store, Fill>() || (copy && !copy->layout)) return;
    visit_fields(stmt, {.buffer = [&](const Buffer& buffer) { tiles.erase(root(buffer)); }});
  });
  BufferMap bytes;
  for (const Buffer& tile : tiles) {
    Shape shape = constant_shape(tile);
    if (shape.back() % 2 != 0) shape = {volume(shape) + 1};
    shape.back() /= 2;
    bytes[tile] = make_buffer(tile->name, DType::UInt8, Scope::Shared, shape, tile->where);
  }
  return bytes;
}

Stmt pack_tiles(Stmt body, const BufferMap& bytes) {
  const auto is_packed = [&](const Buffer& buffer) { return bytes.contains(root(buffer)); };
  const auto in_halves = [&](Element element) {
    element.buffer = changed(element.buffer, [&](BufferNode& node) {
      node.type = root(element.buffer)->narrowed.value();
      node.narrowed.reset();
      node.base = bytes.at(root(element.buffer));
    });
    return element;
  };
  body = rewrite(body, [&](const Stmt& stmt) {
    return stmt.is<Copy, Fill>() && std::ranges::any_of(buffers_in(stmt), is_packed) ? as_parallel(stmt) : stmt;
  });
  body = rewrite_exprs(body, [&](const Expr& node) {
    return node->op == Op::Load && is_packed(node->buffer) ? read_packed(in_halves(element_of(node))) : node;
  });
  body = rewrite_each<Store>(body, [&](const Store& store, const Stmt& stmt) {
    return is_packed(store.to.buffer) ? write_packed(in_halves(store.to), store.value, Facts(), stmt.where()) : stmt;
  });
  return rewrite_elements(body, [](Element element) {
    const Buffer& owner = root(element.buffer);
    const bool is_all_of_it = owner->type == element.buffer->type && same(owner->shape, element.buffer->shape);
    if (owner->scope == Scope::Shared && owner->type == DType::UInt8 && is_all_of_it) element.buffer = owner;
    return element;
  });
}

/// Whether a test has the same outcome for an even position and for the next.
bool holds_for_both(const Expr& even, const Expr& odd, const Facts& facts) {
  if (same(facts.simplify(even), facts.simplify(odd))) return true;
  if (even->op != odd->op) return false;
  const Exprs& first = even->operands;
  const Exprs& second = odd->operands;
  if (even->op == Op::And)
    return holds_for_both(first[0], second[0], facts) && holds_for_both(first[1], second[1], facts);
  if ((even->op != Op::Less && even->op != Op::LessEqual) || !is_signed(first[0]->type)) return false;
  const size_t moving = even->op == Op::Less ? 0 : 1;
  return same(first[1 - moving], second[1 - moving]) && facts.prove(equal(first[moving] + 1, second[moving])) &&
         facts.divisible(first[0], 2) && facts.divisible(first[1], 2);
}

Element byte_at(const Buffer& storage, const Expr& position, const Facts& facts) {
  if (storage->scope == Scope::Shared && storage->type == DType::UInt8) {
    Exprs indices = unravel(position / 2, constant_shape(storage));
    for (Expr& index : indices) index = facts.simplify(index);
    return {storage, indices};
  }
  const Expr count = (storage->strides.empty() ? element_count(storage) : span_of(storage)) * bits_of(storage->type);
  return {flat_view(storage, DType::UInt8, facts.simplify((count + 7) / 8)), {facts.simplify(position / 2)}};
}

/// Two iterations that end by writing the two halves of a byte, as one that stores it. Null if they do not.
Stmt join_iterations(const Stmt& even, const Stmt& odd, const Facts& facts) {
  Stmts first = statements_of(even);
  Stmts second = statements_of(odd);
  if (first.empty() || first.size() != second.size()) return {};
  const Stmt last = first.back();
  if (const auto* branch = last.as<If>()) {
    const auto* other = second.back().as<If>();
    const auto binds = [](const Stmt& stmt) { return stmt.is<Let>(); };
    if (!other || branch->otherwise || !std::all_of(first.begin(), first.end() - 1, binds) ||
        !holds_for_both(branch->condition, other->condition, facts)) {
      return {};
    }
    const Stmt joined = join_iterations(branch->then, other->then, facts);
    if (!joined) return {};
    return block({block({first.begin(), first.end() - 1}), block({second.begin(), second.end() - 1}),
                  last.with(&If::then, joined)});
  }
  const auto low = PackedWrite::ending(first);
  const auto high = PackedWrite::ending(second);
  if (!low || !high || low->position->reads_memory || !facts.divisible(low->position, 2) ||
      !facts.prove(equal(low->position + 1, high->position)) || !holds_for_both(low->inside, high->inside, facts)) {
    return {};
  }
  const auto finish = [&](Stmts steps, const PackedWrite& write) {
    steps.resize(steps.size() - PackedWrite::kStatements);
    if (uses(write.code, write.rounded.variable)) steps.emplace_back(write.rounded, last.where());
    return block(steps);
  };
  const Store store{byte_at(low->storage, low->position, facts), joined_codes(low->code, high->code, facts)};
  return block({finish(first, *low), finish(second, *high), when(facts.simplify(low->inside), {store, last.where()})});
}

class Pairer {
 public:
  explicit Pairer(const Launch& launch) : launch_(launch), on_thread_(Dependence::on_thread(launch)) {}

  Stmt pair(const Stmt& stmt, Facts facts) const {
    if (const auto* loop = stmt.as<For>(); loop && !is_collective(stmt) && !contains<Jump>(stmt)) {
      For paired = *loop;
      return pair_axis(paired.variable, paired.extent, paired.body, facts) ? Stmt(paired, stmt.where()) : stmt;
    }
    if (!stmt.is<Parallel>() || stmt.as<Parallel>()->layout || is_tied_to_threads(stmt)) return stmt;
    Parallel paired = *stmt.as<Parallel>();
    for (size_t axis = 0; axis + 1 < paired.axes.size(); ++axis)
      facts = facts.within(paired.axes[axis], paired.extents[axis]);
    paired.coalesced_width /= 2;
    return pair_axis(paired.axes.back(), paired.extents.back(), paired.body, facts) ? Stmt(paired, stmt.where()) : stmt;
  }

 private:
  /// Whether it matters which thread runs an iteration.
  bool is_tied_to_threads(const Stmt& loop) const {
    BufferSet outer = effects_of(loop).reads;
    walk(loop, [&](const Stmt& stmt) {
      if (stmt.is<Allocate>()) outer.erase(stmt.as<Allocate>()->buffer);
    });
    return uses(loop, launch_.thread) || contains<Shuffle>(loop) ||
           std::ranges::any_of(outer, [&](const Buffer& buffer) { return on_thread_.of(buffer); });
  }

  static bool pair_axis(const Var& axis, Expr& extent, Stmt& body, const Facts& facts) {
    const auto clears_half = [](const Stmt& stmt) {
      return stmt.is<Atomic>() && stmt.as<Atomic>()->kind == Atomic::Kind::BitAnd;
    };
    BufferSet written;
    walk(body, [&](const Stmt& stmt) {
      if (clears_half(stmt)) written.insert(root(stmt.as<Atomic>()->at.buffer));
    });
    if (written.empty() || !facts.divisible(extent, 2)) return false;
    bool reads_written = false;
    walk_exprs(
        body, [&](const Expr& node) { reads_written |= node->op == Op::Load && written.contains(root(node->buffer)); });
    if (reads_written) return false;
    const Expr pairs = facts.simplify(extent / 2);
    const Stmt joined = join_iterations(substitute(body, {{axis, axis * 2}}),
                                        duplicate(substitute(body, {{axis, axis * 2 + 1}})), facts.within(axis, pairs));
    if (!joined) return false;
    body = joined;
    extent = pairs;
    return true;
  }

  const Launch& launch_;
  Dependence on_thread_;
};

Launch packed_and_paired(Launch launch, const BufferMap& bytes, const Context& context) {
  if (!bytes.empty()) launch.body = pack_tiles(launch.body, bytes);
  if (!contains<Atomic>(launch.body)) return launch;
  Facts facts = context.facts(launch);
  for (const Parameter& parameter : context.program.parameters) {
    const Buffer& tensor = parameter.tensor;
    if (!tensor || bits_of(tensor->type) >= 8) continue;
    // The call passes rows of whole bytes.
    facts = facts.assuming(equal(tensor->shape.back() % 2, 0));
    for (size_t axis = 0; axis + 1 < tensor->strides.size(); ++axis)
      facts = facts.assuming(equal(tensor->strides[axis] % 2, 0));
  }
  const Pairer pairer(launch);
  launch.body =
      rewrite(launch.body, facts, [&](const Stmt& stmt, const Facts& known) { return pairer.pair(stmt, known); });
  return launch;
}

}  // namespace

Launch pack_nibbles(Launch launch, const Context& context) {
  BufferMap bytes = packable_tiles(launch.body);
  Launch packed = packed_and_paired(launch, bytes, context);
  if (bytes.empty()) return packed;
  BufferSet in_halves;
  walk(packed.body, [&](const Stmt& stmt) {
    if (const auto* atomic = stmt.as<Atomic>()) in_halves.insert(root(atomic->at.buffer));
  });
  const auto needs_atomics = [&](const auto& entry) { return in_halves.contains(entry.second); };
  if (!context.budget.is_short())
    return std::erase_if(bytes, needs_atomics) > 0 ? packed_and_paired(launch, bytes, context) : packed;
  // The atomics read what they are about to replace.
  for (const auto& entry : bytes) {
    const Stmt clear(Fill{Region::whole(entry.second), integer(0, DType::UInt8)}, entry.first->where);
    if (needs_atomics(entry)) packed.body = block({clear, packed.body});
  }
  return packed;
}

}  // namespace tegula
