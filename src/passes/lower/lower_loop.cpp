#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/lower/interchange.h"
#include "passes/lower/lowering.h"
#include "passes/shared/fragment_uses.h"
#include "passes/shared/in_place_calls.h"

namespace tegula {
namespace {

Stmt in_slots(const Stmt& body, const std::vector<Var>& axes, const Layout& layout, const Expr& slot,
              const Site& site) {
  return map_fragment_uses(body, axes, counters_of(site.loops), [&](const FragmentUse& use) {
    // Inference has checked the writes; the slot is the same either way.
    const auto held = held_slot(layout, use.fragment()->layout.value(), use.access, false, slot);
    if (!held) internal_error(text("a thread does not hold its element of `{}`", use.fragment()->name), body.where());
    return Element{use.fragment(), {*held}, true};
  });
}

bool is_private(const Buffer& buffer) { return buffer->scope == Scope::Fragment || buffer->scope == Scope::Local; }

/// Whether the other copies of an iteration have work to do: on their fragments, or, where the user asked for the
/// copies, on their variables. They cannot compute from memory that the first copy changes.
bool copies_keep_something(const Parallel& loop) {
  const Effects effects = effects_of(loop.body);
  const bool feeds_back = std::ranges::any_of(
      effects.reads, [&](const Buffer& read) { return !is_private(read) && effects.clobbers(read); });
  return any_of(loop.body, [&](const Stmt& stmt) {
    const Scope scope = stmt.is<Store>() ? stmt.as<Store>()->to.buffer->scope : Scope::Global;
    return scope == Scope::Fragment || (scope == Scope::Local && loop.annotated && !feeds_back);
  });
}

/// Lets only the first copy of each iteration have effects outside its own thread.
Stmt once_for_all_copies(const Parallel& loop, const Stmt& body, const Expr& is_first) {
  if (is_first.is(1) || !copies_keep_something(loop)) return when(is_first, body);
  return rewrite(body, [&](const Stmt& stmt) {
    const bool seen_outside =
        is_observable(stmt) || stmt.is<Update>() || (stmt.is<Store>() && !is_private(stmt.as<Store>()->to.buffer));
    return seen_outside ? when(is_first, stmt) : stmt;
  });
}

/// How many consecutive slots hold consecutive elements.
int64_t run_length(const Layout& layout) {
  if (!layout.has_digits() || layout.slot_digits().empty()) return 1;
  const Digit& first = layout.slot_digits().front();
  return first.stride == 1 ? first.extent : 1;
}

/// The extents of the digits of a slot's number.
Shape slot_extents(const Layout& layout) {
  if (!layout.has_digits()) return {layout.slots()};
  Shape extents;
  for (const Digit& digit : layout.slot_digits()) extents.push_back(digit.extent);
  return extents;
}

/// The variables from outside a loop that its iterations use only for themselves.
BufferSet scratch_of(const Stmt& loop, const Liveness& liveness) {
  const Stmt& body = loop.as<Parallel>()->body;
  BufferSet scratch = contains<For>(body) ? effects_of(body).writes : BufferSet();
  walk(body, [&](const Stmt& stmt) {
    if (stmt.is<Allocate>()) scratch.erase(stmt.as<Allocate>()->buffer);
  });
  std::erase_if(scratch, [&](const Buffer& buffer) {
    return buffer->scope != Scope::Local || reads_old_contents(body, buffer) || liveness.is_live_after(loop, buffer);
  });
  return scratch;
}

/// A slot that a guarded load skips keeps its old value, so the device's compiler lets no two such loads into one
/// register be in flight together. Where the slot holds no element, clearing it first ends that chain.
Stmt clear_idle_slots(const Stmt& loop) {
  const Buffer filled = overwritten_by(loop);
  if (!filled || filled->scope != Scope::Fragment || filled->tiles) return {};
  const BufferSet reads = effects_of(loop).reads;
  const bool loads = std::ranges::any_of(reads, [](const Buffer& read) { return read->scope == Scope::Global; });
  return loads && !reads.contains(filled) ? clear_registers(filled, loop.where()) : Stmt();
}

/// `body` without the store that ends it, if one does. Nothing is read after that.
Stmt without_last_store(const Stmt& body) {
  if (const auto* branch = body.as<If>()) {
    const auto side = branch->otherwise ? &If::otherwise : &If::then;
    return body.with(side, without_last_store(branch->*side));
  }
  if (!body.is<Block>()) return body.is<Store>() ? Stmt() : body;
  Stmts parts = statements_of(body);
  parts.back() = without_last_store(parts.back());
  return block(parts);
}

/// Whether threads outside the loop's layout may run it too: it only computes on registers that they do not use.
bool is_harmless_elsewhere(const Parallel& loop) {
  const auto is_within = [&](const Buffer& buffer) {
    return buffer->scope == Scope::Fragment && !buffer->tiles && buffer->layout &&
           threads_of(*loop.layout).contains(threads_of(*buffer->layout));
  };
  bool may_trap = false;
  walk_exprs(loop.body, [&](const Expr& node) {
    const bool divides = node->op >= Op::FloorDivide && node->op <= Op::TruncModulo;
    may_trap = may_trap || node->op == Op::Table || (divides && !node->operands[1].constant());
  });
  walk(loop.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt))
      may_trap = may_trap || std::ranges::any_of(access.starts, [](const Expr& index) { return index->reads_memory; });
  });
  return !may_trap && std::ranges::all_of(buffers_in(loop.body), is_within) &&
         !any_of(loop.body, [](const Stmt& stmt) { return !stmt.is<Block, Let, Store, Update>(); });
}

/// Whether the place of some shared element depends on a value that each lane holds for itself.
bool has_private_rows(const Stmt& body, const Lowering& lowering) {
  bool found = false;
  const auto test = [&](const Expr& node) {
    const bool is_local = node->op == Op::Load && node->buffer->scope == Scope::Local;
    found = found || (is_local && (node->buffer->speculative || lowering.on_lane.of(node->buffer))) ||
            (node->op == Op::Variable && node.get() != lowering.launch.lane.get() && lowering.on_lane.of(node));
  };
  rewrite_elements(body, [&](const Element& element) {
    for (const Expr& index : element.buffer->scope == Scope::Shared ? element.indices : Exprs()) walk(index, test);
    return element;
  });
  return found;
}

}  // namespace

Expr Lowering::thread_from(int first) const { return launch.warp * context.target.warp_size + launch.lane - first; }

Stmt lower_loop(const Stmt& stmt, const Lowering& lowering, std::vector<std::string>& methods) {
  const Parallel& loop = *stmt.as<Parallel>();
  const Layout& layout = loop.layout.value();
  const Expr thread = lowering.thread_from(layout.first_thread());
  const Facts facts = lowering.site.facts.assuming(both(thread >= 0, thread < layout.threads()));
  const Var slot("slot");
  const Facts in_slot = facts.within(slot, layout.slots());

  const Held held = held_by(layout, thread, slot);
  Substitution coordinates;
  for (size_t axis = 0; axis < loop.axes.size(); ++axis)
    coordinates.emplace_back(loop.axes[axis], in_slot.simplify(held.coordinates[axis]));
  Stmt body = substitute(in_slots(loop.body, loop.axes, layout, slot, lowering.site), coordinates);
  body = rewrite_each<Update>(once_for_all_copies(loop, body, in_slot.simplify(held.is_first_copy)),
                              [](const Update& update, const Stmt& inner) {
                                return assign(update.to, combine(update.combiner, load(update.to), update.value),
                                              inner.where());
                              });
  const Expr exists = in_slot.simplify(held.exists);
  body = when(exists, body);
  // A branch that parts the lanes of a warp costs more than their idle arithmetic. So does one around a single element,
  // in a team whose warps all have a scheduler of their own.
  constexpr int kSchedulers = 4;
  const int lanes = lowering.context.target.warp_size;
  const Launch& launch = lowering.launch;
  const Threads& team = lowering.site.team;
  const bool all_may_run = layout.first_thread() % lanes == 0 && !uses(body, launch.thread) &&
                           !uses(body, launch.lane) && !uses(body, launch.warp) && is_harmless_elsewhere(loop);
  const auto threads = static_cast<int>(all_may_run ? ceil_divide(layout.threads(), lanes) * lanes : layout.threads());
  const bool all_run = Threads{layout.first_thread(), threads} == team ||
                       (all_may_run && layout.slots() == 1 && team.count <= kSchedulers * lanes);
  const Expr takes_part = all_run ? boolean(true) : both(thread >= 0, thread < threads);

  const auto is_fragment = [](const Buffer& buffer) { return buffer->scope == Scope::Fragment; };
  const bool whole_warps =
      threads_of(layout).are_whole(lowering.context.target.warp_size) && !uses(body, lowering.launch.thread);
  ThreadLoop thread_loop{
      .variable = slot,
      .extent = layout.slots(),
      .body = body,
      .run = run_length(layout),
      .must_unroll = std::ranges::any_of(buffers_in(body), is_fragment),
      .asynchronous = loop.asynchronous && lowering.context.target.has(CopyInstruction::Asynchronous),
      .lane = whole_warps && !loop.annotated ? lowering.launch.lane : Var(),
      .overwritten = overwritten_inputs(effects_of(without_last_store(body)), lowering.context)};
  const Stmt reads = lowering.early_reads.take_from(thread_loop, slot_extents(layout), facts);
  if (thread_loop.lane && has_private_rows(thread_loop.body, lowering)) thread_loop.lane = {};
  const BufferSet scratch = scratch_of(stmt, lowering.liveness);
  const Stmt slots = block({reads, over_slots(thread_loop, scratch, facts, lowering.context.target, methods)});
  const bool recurs_with_gaps = !lowering.site.loops.empty() && !both(takes_part, exists).is(1);
  return block({recurs_with_gaps ? clear_idle_slots(stmt) : Stmt(), when(takes_part, slots)});
}

Stmt lower_fragment_uses(const Stmt& stmt, const Site& site) {
  return in_slots(stmt, {Var("once")}, Layout::replicated({1}, site.team.count).starting_at(site.team.first), 0, site);
}

}  // namespace tegula
