#include "passes/shared/rings.h"

#include <algorithm>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/shared/default_layout.h"
#include "passes/shared/in_place_calls.h"

namespace tegula {
namespace {

bool own_access_writes(const Stmt& stmt, const Buffer& buffer) {
  return std::ranges::any_of(own_accesses(stmt), [&](const Access& access) {
    return access.kind != Access::Kind::Read && root(access.buffer) == buffer;
  });
}

/// Whether an expression outside every Parallel reads `tensor`.
bool is_read_as_scalar(const Stmt& stmt, const Buffer& tensor) {
  if (stmt.is<Parallel>()) return false;
  bool found = false;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found = found || is_read_as_scalar(inner, tensor); },
                      .expr = [&](const Expr& expr) { found = found || effects_of(expr).reads.contains(tensor); }});
  return found;
}

std::optional<TileLoad> tile_load_at(const Stmts& sequence, size_t position, const Liveness& liveness) {
  const Buffer tile = overwritten_by(sequence[position]);
  if (!tile || tile->scope != Scope::Shared || tile->order || tile->self_ordered) return std::nullopt;
  const Effects own = effects_of(sequence[position]);
  if (own.writes.size() != 1 || own.reads.contains(tile)) return std::nullopt;

  TileLoad load{tile, position, 0, 0};
  const auto after = [&](size_t index) { return liveness.skip(sequence, index + 1, tile); };
  for (size_t index = after(position); index < sequence.size(); index = after(index)) {
    const Stmts uses = liveness.uses_in(sequence[index], tile);
    if (std::ranges::any_of(uses, [&](const Stmt& use) { return own_access_writes(use, tile); })) break;
    if (uses.empty()) continue;
    if (load.first_use == 0) load.first_use = index;
    load.last_use = index;
  }
  if (load.first_use == 0 || liveness.is_live_after(sequence[load.last_use], tile)) return std::nullopt;
  // A view would not follow the tile into its slot, and a bulk store goes on reading after its statement.
  const auto escapes = [&](const Stmt& stmt) {
    if (is_bulk_store(stmt) && root(stmt.as<BulkCopy>()->from.buffer) == tile) return true;
    return std::ranges::any_of(own_accesses(stmt), [&](const Access& access) { return access.buffer->base == tile; });
  };
  for (size_t index = after(position); index <= load.last_use; index = after(index)) {
    const Stmt& stmt = sequence[index];
    if (liveness.jumps_out(stmt) || std::ranges::any_of(liveness.uses_in(stmt, tile), escapes)) return std::nullopt;
  }
  return load;
}

}  // namespace

bool is_plain_load(const Stmt& stmt) {
  if (const auto* copy = stmt.as<Copy>())
    return copy->from.buffer->scope == Scope::Global && copy->to.buffer->scope == Scope::Shared;
  if (const auto* fill = stmt.as<Fill>()) return fill->to.buffer->scope == Scope::Shared;
  const auto* loop = stmt.as<Parallel>();
  if (!loop || !loop->body || loop->asynchronous) return false;
  const Stmts body = statements_of(loop->body);
  const auto* store = body.back().as<Store>();
  if (!store || store->to.buffer->scope != Scope::Shared ||
      !std::all_of(body.begin(), body.end() - 1, [](const Stmt& one) { return one.is<Let>(); })) {
    return false;
  }
  const Expr& value = store->value->op == Op::Select ? store->value->operands[1] : store->value;
  return value->op == Op::Load && value->buffer->scope == Scope::Global;
}

bool only_loads(const Stmt& stmt) {
  if (!stmt.is<Block, For, If>()) return stmt.is<Let, Assume>() || is_plain_load(stmt);
  bool only = !stmt.is<For>() || stmt.as<For>()->stages == 0;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { only = only && only_loads(inner); }});
  return only;
}

int64_t asynchronous_bytes(const Stmt& load, Facts facts) {
  const Stmt stmt = as_asynchronous(load);
  const Parallel& loop = *stmt.as<Parallel>();
  const Stmts body = statements_of(loop.body);
  const Expr& stored = body.back().as<Store>()->value;
  const Expr& value = stored->op == Op::Select ? stored->operands[1] : stored;
  if (loop.layout || value->op != Op::Load || value->buffer->outside || root(value->buffer)->outside) return 0;
  const int64_t bytes = bytes_of(value->type);
  const int64_t run = std::max<int64_t>(kRegisterBytes / bytes, 1);
  for (size_t axis = 0; axis < loop.axes.size(); ++axis) facts = facts.within(loop.axes[axis], loop.extents[axis]);
  for (const Stmt& binding : body) facts = facts.after(binding);
  const Var& sweep = loop.axes[sweep_axis(loop)];
  const auto starts_words = [&](const Element& element) {
    return facts.divisible(substitute(uncut_offset(element), {{sweep, sweep * run}}), run);
  };
  const bool is_aligned = base_alignment(value->buffer) >= kRegisterBytes && starts_words(element_of(value));
  const bool keeps_rows = uses(body.back().as<Store>()->to.indices.back(), sweep);
  return is_aligned && keeps_rows ? volume(constant_extents(loop).value()) * bytes : 0;
}

Stmt as_asynchronous(const Stmt& stmt) {
  if (!is_plain_load(stmt)) return map_fields(stmt, {.stmt = as_asynchronous});
  return (stmt.is<Parallel>() ? stmt : as_parallel(stmt)).with(&Parallel::asynchronous, true);
}

bool can_load_ahead(const For& loop) {
  return !jumps_out(loop.body) && !contains<Team>(loop.body) && !any_of(loop.body, waits_for_others);
}

std::map<size_t, TileLoad> find_rings(const Stmts& sequence, const Liveness& liveness,
                                      const std::function<bool(const Stmt&)>& is_eligible) {
  std::map<size_t, TileLoad> loads;
  for (size_t position = 0; position < sequence.size(); ++position) {
    if (!is_eligible(sequence[position])) continue;
    if (const auto load = tile_load_at(sequence, position, liveness)) loads.emplace(position, *load);
  }
  return loads;
}

Dependence changed_by(const For& loop) {
  return {loop.body, [effects = effects_of(loop.body)](const Expr& node) {
            return node->op == Op::Load && (effects.clobbers(node->buffer) || node->buffer->scope == Scope::Fragment);
          }};
}

Buffer make_ring(const Buffer& tile, int slots) {
  return changed(tile, [&](BufferNode& node) {
    node.shape.insert(node.shape.begin(), slots);
    node.in_ring = node.self_ordered = true;
  });
}

Buffer make_ring_barriers(const std::string& name, int slots, int fillers, int readers, const SourceLocation& where) {
  return changed(make_buffer(name + "_barriers", DType::UInt64, Scope::Shared, {2 * slots}, where),
                 [&](BufferNode& node) {
                   node.arrivals.assign(slots, fillers);
                   node.arrivals.resize(2 * slots, readers);
                 });
}

Buffer make_cursor(const std::string& name, int slots, Stmts& set_up, const SourceLocation& where) {
  Buffer cursor = make_buffer(name, DType::Int32, Scope::Local, {2}, where);
  set_up.insert(
      set_up.end(),
      {{Allocate{cursor}, where}, {Store{{cursor, {0}}, slots - 1}, where}, {Store{{cursor, {1}}, 1}, where}});
  return cursor;
}

Dependence on_consumers_own(const Launch& launch, const Stmt& body, const Context& context) {
  Effects effects = effects_of(body);
  // The consumers wait for the loads of tiles, but not for another team to read a scalar that they may overwrite.
  for (const Buffer& input : overwritten_inputs(effects, context)) {
    if (is_read_as_scalar(body, input)) effects.writes.insert(input);
  }
  return {body, [thread = launch.thread, warp = launch.warp, effects = std::move(effects)](const Expr& node) {
            if (node->op == Op::Variable) return node.get() == thread.get() || node.get() == warp.get();
            const Scope scope = node->buffer->scope;
            return scope == Scope::Global ? effects.clobbers(node->buffer) : scope != Scope::Local;
          }};
}

bool is_common_scalar_work(const Stmt& stmt, const Dependence& on_consumers) {
  if (const auto* allocate = stmt.as<Allocate>()) return !on_consumers.of(allocate->buffer);
  if (const auto* store = stmt.as<Store>())
    return store->to.buffer->scope == Scope::Local && !on_consumers.of(store->to.buffer);
  return stmt.is<Jump>() || (stmt.is<Let, Assume>() && !on_consumers.within(stmt));
}

Stmt in_slot(const Stmt& stmt, const BufferMap& rings, const Expr& slot) {
  const auto move_element = [&](Element element) {
    if (!rings.contains(element.buffer)) return element;
    element.buffer = rings.at(element.buffer);
    element.indices.insert(element.indices.begin(), slot);
    return element;
  };
  const auto move_region = [&](Region region) {
    if (!rings.contains(region.buffer)) return region;
    region.buffer = rings.at(region.buffer);
    region.starts.insert(region.starts.begin(), slot);
    region.extents.insert(region.extents.begin(), 1);
    return region;
  };
  return rewrite(rewrite_elements(stmt, move_element),
                 [&](const Stmt& inner) { return map_fields(inner, {.region = move_region}); });
}

Slices slice_control(const Stmt& stmt, const Facts& facts,
                     const std::function<Slices(const Stmt&, const Facts&)>& slice) {
  Stmts produced;
  const Stmt consumer = map_children(stmt, facts, [&](const Stmt& inner, const Facts& known) {
    const Slices parts = slice(inner, known);
    produced.push_back(parts.producer);
    return parts.consumer;
  });
  const auto does_work = [](const Stmt& inner) { return !inner.is<Block, Let, Assume, Allocate>(); };
  if (std::ranges::none_of(produced, [&](const Stmt& part) { return any_of(part, does_work); })) return {{}, consumer};
  auto next = produced.begin();
  return {map_fields(stmt, {.stmt = [&](const Stmt&) { return *next++; }}), consumer};
}

}  // namespace tegula
