#include "passes/synchronise/touches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "analysis/definitions.h"
#include "analysis/form.h"
#include "passes/shared/in_place_calls.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

bool may_share_memory(const Touch& a, const Touch& b) {
  const Buffer& first = root(a.buffer);
  const Buffer& second = root(b.buffer);
  if (first->scope != second->scope) return false;
  if (first != second) {
    if (first->scope == Scope::Global) return Effects{{}, {first}}.clobbers(second);
    return first->offset < b.end && second->offset < a.end;
  }
  for (size_t axis = 0; a.buffer == b.buffer && axis < std::min(a.box.size(), b.box.size()); ++axis) {
    if (a.box[axis].most < b.box[axis].least || b.box[axis].most < a.box[axis].least) return false;
  }
  for (size_t axis = 0; a.buffer == b.buffer && axis < std::min(a.spans.size(), b.spans.size()); ++axis) {
    const Span& one = a.spans[axis];
    const Span& other = b.spans[axis];
    if (one.base && other.base && same(one.base, other.base) &&
        (one.offsets.most < other.offsets.least || other.offsets.most < one.offsets.least)) {
      return false;
    }
  }
  return !first->self_ordered;
}

/// Whether one thread makes both accesses to each element, if the two cover the same part of a tensor.
bool have_same_owners(const Touch& a, const Touch& b) {
  const auto* one = a.owning_loop.as<Parallel>();
  const auto* other = b.owning_loop.as<Parallel>();
  return one && other && one->layout == other->layout && take_same_steps(*one, a.buffer, *other, b.buffer);
}

/// Whether `later` overwrites what other threads may not have read yet, if a call passes one tensor for the two.
bool overtakes_in_place(const Touch& earlier, const Touch& later) {
  return earlier.kind == Access::Kind::Read && !earlier.is_bulk_load && earlier.team == later.team &&
         later.passed_alike.contains(root(earlier.buffer)) && !have_same_owners(earlier, later);
}

}  // namespace

Reach conflict(const Touch& earlier, const Touch& later, int warp_size) {
  if (overtakes_in_place(earlier, later)) {
    Touch in_place = later;
    in_place.buffer = later.buffer->base
                          ? changed(later.buffer, [&](BufferNode& view) { view.base = root(earlier.buffer); })
                          : root(earlier.buffer);
    in_place.passed_alike.clear();
    return conflict(earlier, in_place, warp_size);
  }
  const bool commute = (earlier.kind == Access::Kind::Read && later.kind == Access::Kind::Read) ||
                       (earlier.commutes_with && earlier.commutes_with == later.commutes_with);
  const bool is_for_user =
      earlier.buffer->scope == Scope::Global && !earlier.by_tile_operation && !later.by_tile_operation;
  const bool is_in_flight = earlier.part == Touch::Part::Start || later.part == Touch::Part::End ||
                            (earlier.is_bulk_load && later.is_bulk_load);
  if (commute || is_for_user || is_in_flight || !may_share_memory(earlier, later)) return Reach::Thread;
  const Reach reach = reach_between(*earlier.footprint, *later.footprint, earlier.buffer == later.buffer, warp_size);
  return reach == Reach::Warp && (earlier.behind_warp_barrier || later.behind_warp_barrier) ? Reach::Thread : reach;
}

Touches in_earlier_round(Touches touches, const Stmt& loop) {
  const auto* counted = loop.as<For>();
  const Definitions of_loop(loop);
  const Definitions of_body(counted ? counted->body : loop);
  for (Touch& touch : touches) {
    for (Span& span : touch.spans) {
      if (!span.base || !of_loop.are_used_by(span.base)) continue;
      const auto step =
          counted && !of_body.are_used_by(span.base)
              ? Facts()
                    .simplify(substitute(span.base, {{counted->variable, counted->variable + 1}}) - span.base)
                    .constant()
              : std::nullopt;
      if (step) span.offsets = span.offsets + Interval{*step, *step} * Interval{INT32_MIN, -1};
      if (!step) span = {};
    }
  }
  return touches;
}

Touches coarsened(const Touches& touches) {
  using Key = std::tuple<int64_t, Access::Kind, Threads, bool, std::optional<Atomic::Kind>, bool, bool, Touch::Part>;
  std::map<Key, Touch> hulls;
  for (const Touch& touch : touches) {
    const Key key(touch.buffer->id, touch.kind, touch.team, touch.by_tile_operation, touch.commutes_with,
                  touch.behind_warp_barrier, touch.behind_signal, touch.part);
    const auto [entry, is_new] = hulls.try_emplace(key, touch);
    if (is_new) continue;
    Touch& hull = entry->second;
    hull.scatters = nullptr;
    hull.spans.clear();
    hull.passed_alike.insert(touch.passed_alike.begin(), touch.passed_alike.end());
    if (touch.buffer->scope != Scope::Global || !have_same_owners(hull, touch)) hull.owning_loop = {};
    hull.is_bulk_load = hull.is_bulk_load && touch.is_bulk_load;
    if (hull.threads != touch.threads) hull.threads = hull.team;
    hull.footprint = std::make_shared<const Footprint>(covering(*hull.footprint, *touch.footprint));
    hull.box.resize(std::min(hull.box.size(), touch.box.size()));
    for (size_t axis = 0; axis < hull.box.size(); ++axis) {
      hull.box[axis] = {std::min(hull.box[axis].least, touch.box[axis].least),
                        std::max(hull.box[axis].most, touch.box[axis].most)};
    }
  }
  Touches result;
  for (const auto& entry : hulls) result.push_back(entry.second);
  return result;
}

Threads Scene::range() const {
  if (active->empty()) return {};
  return {static_cast<int>(active->front()), static_cast<int>(active->back() + 1 - active->front())};
}

Scene Scene::of(const Threads& team, const Facts& facts) {
  std::vector<int64_t> threads(team.count);
  std::iota(threads.begin(), threads.end(), team.first);
  return {facts, team, std::make_shared<const std::vector<int64_t>>(std::move(threads))};
}

Span TouchFinder::span_of(const Expr& start, int64_t extent, const Scene& scene) const {
  if (start->reads_memory || !is_linear(start->type) || scene.facts.may_have_wrapped(start)) return {};
  Substitution corner{{launch_.thread, 0}};
  for (const Expr& axis : scene.axes) corner.emplace_back(axis, integer(0, axis->type));
  // The normal form puts a constant last, and that goes to the offsets.
  Expr base = Facts().simplify(substitute(start, corner));
  if ((base->op == Op::Add || base->op == Op::Subtract) && base->operands[1].constant()) base = base->operands[0];
  if (on_thread_.of(base)) return {};
  return {base, scene.facts.bounds(start - base) + Interval{0, extent - 1}};
}

bool TouchFinder::takes_own_data(const Expr& index) const {
  bool found = false;
  walk(index, [&](const Expr& node) {
    const bool is_data = node->op == Op::Load || (node->op == Op::Variable && node.get() != launch_.thread.get());
    found = found || (is_data && on_thread_.of(node));
  });
  return found;
}

Touches TouchFinder::own(const Stmt& stmt, const Scene& scene, bool by_tile_operation) const {
  Touches touches;
  for (const Access& access : stmt.is<RingStep>() ? std::vector<Access>() : own_accesses(stmt)) {
    if (access.buffer->scope == Scope::Fragment || access.buffer->scope == Scope::Local) continue;
    Touch touch{access.kind, access.buffer, {}, scene.team, scene.range(), by_tile_operation, nullptr, stmt.where()};
    if (const Buffer& owner = root(access.buffer); owner->scope == Scope::Shared)
      touch.end = owner->offset + storage_bytes(owner);
    if (const auto* atomic = stmt.as<Atomic>(); atomic && access.kind == Access::Kind::Atomic) {
      const bool shows_order = atomic->kind == Atomic::Kind::Store || (atomic->previous && by_tile_operation);
      if (!shows_order) touch.commutes_with = atomic->kind;
    }
    // No barrier can order two products.
    if (stmt.is<Gemm, TensorSpread>() && access.buffer->scope == Scope::Tensor) touch.commutes_with = Atomic::Kind::Add;
    if (stmt.is<Wait>() && stmt.as<Wait>()->queue == Queue::Loads) touch.part = Touch::Part::End;
    touch.is_bulk_load = stmt.is<BulkCopy>() && stmt.as<BulkCopy>()->barrier && !access.buffer->in_ring;
    if (stmt.is<Store>() && access.kind == Access::Kind::Write && access.buffer->scope == Scope::Global)
      touch.passed_alike = passed_alike(root(access.buffer), context_.program, context_.clashes);
    Exprs indices;
    bool names_thread = false;
    for (size_t axis = 0; axis < access.starts.size() && !access.buffer->self_ordered; ++axis) {
      const Expr& index = access.starts[axis];
      const Interval start = scene.facts.bounds(index);
      touch.box.push_back({start.least, start.most > INT32_MAX ? INT64_MAX : start.most + access.extents[axis] - 1});
      indices.push_back(access.extents[axis] == 1 ? index : Expr());
      touch.spans.push_back(span_of(index, access.extents[axis], scene));
      names_thread = names_thread || uses(index, launch_.thread);
      if (scene.apart && stmt.is<Store>() && access.kind == Access::Kind::Write && takes_own_data(index))
        touch.scatters = stmt.id();
    }
    if (by_tile_operation && !names_thread) indices.clear();
    // A warp reaches only its own lanes, and has waited for its own copies.
    if (stmt.is<TensorCopy>()) indices = {launch_.thread % kTensorGroup};
    touch.footprint = std::make_shared<const Footprint>(scene.active, launch_.thread, indices, scene.facts);
    touches.push_back(std::move(touch));
  }
  return touches;
}

Touches TouchFinder::all(const Stmt& stmt, const Scene& scene, bool by_tile_operation) const {
  by_tile_operation = by_tile_operation || stmt.is<Parallel, BulkCopy, Gemm, TensorCopy, TensorSpread>() ||
                      (!scene.apart && stmt.is<Store>() && !on_thread_.within(stmt));
  Touches touches = own(stmt, scene, by_tile_operation);
  map_inside(stmt, scene, [&](const Stmt& inner, const Scene& inside) {
    append(touches, all(inner, inside, by_tile_operation));
    return inner;
  });
  // What a loop in here defines has other values in other rounds, which nothing outside can tell apart.
  if (stmt.is<For, While, Parallel>()) {
    const Definitions defined(stmt);
    for (Touch& touch : touches) {
      for (Span& span : touch.spans) {
        if (span.base && defined.are_used_by(span.base)) span = {};
      }
    }
  }
  if (const auto* loop = stmt.as<Parallel>(); loop && loop->layout && !loop->layout->is_replicated()) {
    for (Touch& touch : touches) touch.owning_loop = stmt;
  }
  if (starts_loads(stmt) && context_.target.has(CopyInstruction::Asynchronous)) {
    for (Touch& touch : touches) {
      if (touch.kind == Access::Kind::Write && touch.buffer->scope == Scope::Shared) touch.part = Touch::Part::Start;
    }
  }
  return touches;
}

Stmt TouchFinder::map_inside(const Stmt& stmt, const Scene& scene,
                             const std::function<Stmt(const Stmt&, const Scene&)>& change) const {
  Scene inside = scene;
  if (const auto* team = stmt.as<Team>()) {
    const Threads members{team->first, team->count};
    inside = Scene::of(members, scene.facts.assuming(context_.belongs(launch_, members)));
  }
  if (const auto* loop = stmt.as<Parallel>(); loop && loop->layout && threads_of(*loop->layout) != scene.team)
    inside.active = Scene::of(threads_of(*loop->layout), {}).active;
  inside.apart = inside.apart || is_steered(stmt);
  if (const auto* loop = stmt.as<Parallel>()) inside.axes.assign(loop->axes.begin(), loop->axes.end());
  if (const auto* loop = stmt.as<For>(); loop && !scene.axes.empty()) inside.axes.push_back(loop->variable);
  const auto* branch = stmt.as<If>();
  bool is_first_side = branch && branch->then;
  return map_children(stmt, Facts(inside.facts), [&](const Stmt& child, const Facts& known) {
    inside.facts = known;
    if (branch) {
      const Expr taken = std::exchange(is_first_side, false) ? branch->condition : negation(branch->condition);
      inside.active = narrowed(scene.active, launch_.thread, taken);
    }
    return change(child, inside);
  });
}

}  // namespace tegula
