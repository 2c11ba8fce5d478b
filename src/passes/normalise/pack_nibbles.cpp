// Keeps 4-bit elements two to a byte in shared memory, and writes whole bytes where a loop sets both halves.
//
//   parallel j in 64: t[j] = f(j)   =>   parallel j in 32: bytes[j] = code(f(2j)) | code(f(2j + 1)) << 4
//
// Any other store to half a byte takes two atomics, so a tile that needs such stores is packed only if memory is short.
// One that a reduction or a scan works on stays in its wider type, and one that a matrix unit reads as float4 is always
// packed. Runs before anything counts shared memory or looks for copies, which these loops then are.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "analysis/packed.h"
#include "analysis/spans.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/scaled_operands.h"

namespace tegula {
namespace {

bool clears_half(const Stmt& stmt) { return stmt.is<Atomic>() && stmt.as<Atomic>()->kind == Atomic::Kind::BitAnd; }

bool multiplies_float4(const Stmt& stmt) {
  const auto* gemm = stmt.as<Gemm>();
  return gemm && gemm->unit && bits_of(gemm->unit->types.front().a) < 8;
}

/// For each shared tile that can be packed, the bytes that take its place.
BufferMap packable_tiles(const Stmt& body) {
  BufferSet tiles = buffers_in(body);
  std::erase_if(tiles,
                [](const Buffer& tile) { return !tile->narrowed || tile->scope != Scope::Shared || tile->order; });
  if (tiles.empty()) return {};
  walk(body, [&](const Stmt& stmt) {
    const auto* copy = stmt.as<Copy>();
    if (stmt.is<Store, Fill>() || (copy && !copy->layout) || multiplies_float4(stmt)) return;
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

/// Gives each product of float4 operands that will be whole bytes along K, by copying those that would not.
Stmt with_packable_operands(const Launch& launch, const Context& context) {
  const BufferMap bytes = packable_tiles(launch.body);
  return context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (!multiplies_float4(stmt)) return stmt;
    Gemm gemm = *stmt.as<Gemm>();
    Stmts steps;
    for (const Role role : {Role::A, Role::B}) {
      const OperandView view(gemm, role);
      const Buffer& tile = view.region.buffer;
      if (!view.k_major || !bytes.contains(tile) || constant_shape(tile).back() % 2 != 0 ||
          !site.facts.divisible(view.region.starts.back(), 2)) {
        steps.push_back(stage_along_k(gemm, role, DType::Float4E2M1, stmt.where()));
      }
    }
    steps.emplace_back(std::move(gemm), stmt.where());
    return block(steps);
  });
}

Stmt pack_tiles(Stmt body, const BufferMap& bytes) {
  body = rewrite_each<Gemm>(body, [&](Gemm gemm, const Stmt& stmt) {
    if (!multiplies_float4(stmt)) return stmt;
    for (Region* operand : {&gemm.a, &gemm.b}) {
      operand->buffer = bytes.at(operand->buffer);
      operand->starts.back() = operand->starts.back() / 2;
      operand->extents.back() /= 2;
    }
    gemm.packed = true;
    return Stmt(std::move(gemm), stmt.where());
  });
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

/// Parts a loop's body that ends in a write into what computes the code and stores it at `kept`, and what writes it
/// from there. Both are null if the second would need anything else from the first.
std::pair<Stmt, Stmt> part_at_code(const Stmt& body, const Element& kept) {
  Stmts steps = statements_of(body);
  if (steps.empty()) return {};
  const Stmt last = steps.back();
  const auto is_outer = [&](const Expr& expr) { return !expr->reads_memory && !uses_definitions_of(expr, body); };
  if (const auto* branch = last.as<If>(); branch && !branch->otherwise && is_outer(branch->condition)) {
    const auto [computes, writes] = part_at_code(branch->then, kept);
    if (!writes) return {};
    const Stmt second = last.with(&If::then, writes);
    steps.pop_back();
    bool is_apart = true;
    walk_exprs(second, [&](const Expr& node) {
      is_apart = is_apart && (node->op != Op::Variable || !uses_definitions_of(node, block(steps)));
    });
    return is_apart ? std::pair(block({block(steps), last.with(&If::then, computes)}), second)
                    : std::pair<Stmt, Stmt>();
  }
  const auto write = PackedWrite::ending(steps);
  if (!write || !uses(write->code, write->rounded.variable) || !is_outer(write->position) || !is_outer(write->inside))
    return {};
  Stmts writing(steps.end() - PackedWrite::kStatements, steps.end());
  steps.resize(steps.size() - PackedWrite::kStatements);
  writing[1] = writing[1].with(&Let::value, write->value_of(load(kept)));
  steps.insert(steps.end(), {{write->rounded, last.where()}, assign(kept, write->code, last.where())});
  return {block(steps), block(writing)};
}

/// A loop that only moves the bytes of a box into a shared tile, as the Copy that later passes can start early.
Stmt as_byte_copy(const Parallel& loop, const Facts& facts, const SourceLocation& where) {
  const auto* store = loop.body.as<Store>();
  const auto shape = constant_extents(loop);
  if (!store || !shape || store->value->op != Op::Load || store->to.buffer->scope != Scope::Shared)
    return {loop, where};
  Substitution origin;
  for (const Var& axis : loop.axes) origin.emplace_back(axis, 0);
  const auto box_of = [&](const Element& element) -> std::optional<Region> {
    Region box{element.buffer};
    size_t axis = 0;
    for (const Expr& index : element.indices) {
      const Expr& start = box.starts.emplace_back(facts.simplify(substitute(index, origin)));
      const bool moves = axis < shape->size() && facts.prove(equal(index, start + loop.axes[axis]));
      if (start->reads_memory || (!moves && !facts.prove(equal(index, start)))) return std::nullopt;
      box.extents.push_back(moves ? (*shape)[axis++] : 1);
    }
    return axis == shape->size() ? std::optional(box) : std::nullopt;
  };
  const auto from = box_of(element_of(store->value));
  const auto to = box_of(store->to);
  return from && to ? Stmt(Copy{.from = *from, .to = *to, .coalesced_width = loop.coalesced_width}, where)
                    : Stmt(loop, where);
}

class Pairer {
 public:
  explicit Pairer(const Launch& launch) : launch_(launch), on_thread_(Dependence::on_thread(launch)) {}

  Stmt pair(const Stmt& stmt, const Facts& facts) const {
    if (const auto* loop = stmt.as<For>(); loop && !is_collective(stmt) && !contains<Jump>(stmt)) {
      For paired = *loop;
      return pair_axis(paired.variable, paired.extent, paired.body, facts) ? Stmt(paired, stmt.where()) : stmt;
    }
    const auto* loop = stmt.as<Parallel>();
    if (!loop || !contains<Atomic>(stmt)) return stmt;
    // The codes are computed in a loop of the old shape, which keeps its layout and its vectors.
    if (const auto shape = constant_extents(*loop); shape && !reads_what_it_packs(loop->body)) {
      const Element kept{make_buffer("codes", DType::UInt8, Scope::Fragment, *shape, stmt.where()),
                         {loop->axes.begin(), loop->axes.end()}};
      const auto [computes, writes] = part_at_code(loop->body, kept);
      const Stmt second =
          writes ? in_pairs(duplicate({Parallel{loop->axes, loop->extents, writes}, stmt.where()}), facts) : Stmt();
      if (second) return block({stmt.with(&Parallel::body, computes), second});
    }
    const Stmt paired = loop->layout || is_tied_to_threads(stmt) ? Stmt() : in_pairs(stmt, facts);
    return paired ? paired : stmt;
  }

 private:
  static Stmt in_pairs(const Stmt& stmt, Facts facts) {
    Parallel loop = *stmt.as<Parallel>();
    for (size_t axis = 0; axis + 1 < loop.axes.size(); ++axis)
      facts = facts.within(loop.axes[axis], loop.extents[axis]);
    loop.coalesced_width /= 2;
    if (!pair_axis(loop.axes.back(), loop.extents.back(), loop.body, facts)) return {};
    return as_byte_copy(loop, facts.within(loop.axes.back(), loop.extents.back()), stmt.where());
  }

  /// Whether it matters which thread runs an iteration.
  bool is_tied_to_threads(const Stmt& loop) const {
    BufferSet outer = effects_of(loop).reads;
    walk(loop, [&](const Stmt& stmt) {
      if (stmt.is<Allocate>()) outer.erase(stmt.as<Allocate>()->buffer);
    });
    return uses(loop, launch_.thread) || contains<Shuffle>(loop) ||
           std::ranges::any_of(outer, [&](const Buffer& buffer) { return on_thread_.of(buffer); });
  }

  static bool reads_what_it_packs(const Stmt& body) {
    BufferSet written;
    walk(body, [&](const Stmt& stmt) {
      if (const auto* atomic = stmt.as<Atomic>()) written.insert(root(atomic->at.buffer));
    });
    bool reads = false;
    walk_exprs(body, [&](const Expr& node) { reads |= node->op == Op::Load && written.contains(root(node->buffer)); });
    return reads;
  }

  static bool pair_axis(const Var& axis, Expr& extent, Stmt& body, const Facts& facts) {
    if (!any_of(body, clears_half) || !facts.divisible(extent, 2) || reads_what_it_packs(body)) return false;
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

/// Makes one iteration of a Parallel from each write that all threads agree on. Those that each did it would race.
Stmt write_once(const Stmt& stmt, const Dependence& on_thread) {
  if (stmt.is<Parallel>() || on_thread.steers(stmt)) return stmt;
  if (!stmt.is<Block>())
    return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return write_once(inner, on_thread); }});
  Stmts steps;
  for (const Stmt& inner : stmt.as<Block>()->body) {
    steps.push_back(write_once(inner, on_thread));
    if (!PackedWrite::ending(steps)) continue;
    const Stmt write = block({steps.end() - PackedWrite::kStatements, steps.end()});
    if (on_thread.within(write)) continue;
    steps.resize(steps.size() - PackedWrite::kStatements);
    steps.push_back(parallel(
        {}, [&](const Exprs&) { return write; }, write.where()));
  }
  return block(steps);
}

Launch packed_and_paired(Launch launch, const BufferMap& bytes, const Context& context) {
  if (!bytes.empty()) launch.body = pack_tiles(launch.body, bytes);
  if (!any_of(launch.body, clears_half)) return launch;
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
  launch.body = write_once(launch.body, Dependence::on_thread(launch));
  return launch;
}

}  // namespace

Launch pack_nibbles(Launch launch, const Context& context) {
  if (any_of(launch.body, multiplies_float4)) launch.body = with_packable_operands(launch, context);
  BufferMap bytes = packable_tiles(launch.body);
  Launch packed = packed_and_paired(launch, bytes, context);
  if (bytes.empty()) return packed;
  BufferSet in_halves, multiplied;
  walk(packed.body, [&](const Stmt& stmt) {
    if (const auto* atomic = stmt.as<Atomic>()) in_halves.insert(root(atomic->at.buffer));
    if (multiplies_float4(stmt)) multiplied.merge(buffers_in(stmt));
  });
  const auto stays_wide = [&](const auto& entry) {
    return in_halves.contains(entry.second) && !multiplied.contains(entry.second) && !context.budget.is_short();
  };
  if (std::erase_if(bytes, stays_wide) > 0) packed = packed_and_paired(launch, bytes, context);
  // The atomics read what they are about to replace.
  for (const auto& entry : bytes) {
    const Stmt clear(Fill{Region::whole(entry.second), integer(0, DType::UInt8)}, entry.first->where);
    if (in_halves.contains(entry.second)) packed.body = block({clear, packed.body});
  }
  return packed;
}

}  // namespace tegula
