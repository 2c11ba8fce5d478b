// Sends a tile to global memory by bulk stores, where its loop's layout would otherwise scatter short runs, as an
// accumulator's does. Each warp cuts its share into small boxes, and for each one computes the values, writes them to
// a staging slot of its own and starts the store. No barrier is wider than a warp.
//
// Atomic sums of floats leave the same way, as bulk reductions, which no thread waits for.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "analysis/ownership.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/cost/resources.h"
#include "passes/overlap/corners.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/bulk_copies.h"
#include "passes/shared/teams.h"

namespace tegula {
namespace {

constexpr int64_t kBoxRows = 16;
/// Room for barriers, and for the gaps that alignment leaves.
constexpr int64_t kSpareBytes = 1024;

/// A layout seen as boxes: lanes and `slot` fill one densely, while `warp` and `box` digits say where it lies.
struct Boxes {
  Shape extents{1, 1};
  Digits lane, slot, warp, box;
};

std::pair<Digit, Digit> cut(const Digit& digit, int64_t low) {
  return {{low, digit.axis, digit.stride}, {digit.extent / low, digit.axis, digit.stride * low}};
}

std::optional<Boxes> find_boxes(const Layout& layout, int element_bytes, int warp_size) {
  Boxes boxes;
  for (const Digit& digit : layout.thread_digits()) {
    const int64_t low = std::min(digit.extent, warp_size / span_of(boxes.lane));
    if (digit.extent % low != 0 || warp_size % (span_of(boxes.lane) * low) != 0) return std::nullopt;
    if (low > 1) boxes.lane.push_back(cut(digit, low).first);
    if (low < digit.extent) boxes.warp.push_back(cut(digit, low).second);
  }
  // Grow the box along each axis by whichever digit continues it, up to one swizzled line by a few rows.
  const Shape limits{kBoxRows, Placement::kLineBytes / element_bytes};
  Digits slots = layout.slot_digits();
  std::vector<int64_t> taken(slots.size(), 1);
  size_t lanes_taken = 0;
  for (const int axis : {kRow, kColumn}) {
    int64_t& extent = boxes.extents[axis];
    const auto continues = [&](const Digit& digit) { return digit.axis == axis && digit.stride == extent; };
    for (int64_t before = 0; before != extent;) {
      before = extent;
      if (const auto lane = std::ranges::find_if(boxes.lane, continues); lane != boxes.lane.end()) {
        extent *= lane->extent;
        ++lanes_taken;
      } else if (const auto slot = std::ranges::find_if(slots, continues); slot != slots.end()) {
        int64_t& low = taken[slot - slots.begin()];
        while (slot->extent % (2 * low) == 0 && extent * 2 * low <= limits[axis]) low *= 2;
        extent *= low;
      }
    }
  }
  for (size_t index = 0; index < slots.size(); ++index) {
    boxes.slot.push_back(cut(slots[index], taken[index]).first);
    boxes.box.push_back(cut(slots[index], taken[index]).second);
  }
  const int64_t row_bytes = boxes.extents[kColumn] * element_bytes;
  if (lanes_taken != boxes.lane.size() ||
      Placement::widest(boxes.extents[kRow], row_bytes).swizzle_bytes != row_bytes) {
    return std::nullopt;
  }
  return boxes;
}

/// The region that a loop of two axes stores to, if its rows and columns are the loop's own.
std::optional<Region> stored_region(const Parallel& loop, const Element& to, const Facts& facts, const Launch& launch) {
  Region region{to.buffer};
  Exprs steps;
  for (const Expr& index : to.indices) {
    region.starts.push_back(facts.simplify(substitute(index, {{loop.axes[kRow], 0}, {loop.axes[kColumn], 0}})));
    const Expr step = facts.simplify(index - region.starts.back());
    if (index->reads_memory || uses(index, launch.thread) || uses_definitions_of(index, loop.body)) return std::nullopt;
    if (!step.is(0)) steps.push_back(step);
    region.extents.push_back(step.is(0) || steps.size() > 2 ? 1 : loop.extents[steps.size() - 1]->integer);
  }
  const bool plain = same(steps, {loop.axes[kRow], loop.axes[kColumn]}) && region.extents.back() > 1;
  return plain ? std::optional(region) : std::nullopt;
}

/// Bulk stores land in no order, so no other access of the block, nor this one again, may touch the same elements.
bool is_only_access(const Region& region, const Site& site, const std::vector<Access>& of_tensor) {
  const Buffer& tensor = root(region.buffer);
  int overlapping = 0;
  for (const Access& access : of_tensor) {
    bool apart = false;
    for (size_t axis = 0; access.buffer == region.buffer && axis < access.starts.size(); ++axis) {
      const bool fixed = region.extents[axis] == 1 && access.extents[axis] == 1 && region.starts[axis].constant() &&
                         access.starts[axis].constant();
      apart = apart || (fixed && !same(region.starts[axis], access.starts[axis]));
    }
    if (!apart && ++overlapping > 1) return false;
  }
  const auto moves_on = [&](const Stmt& enclosing) {
    const auto* loop = enclosing.as<For>();
    bool moves = loop && (loop->kind == For::Kind::Blocks || loop->kind == For::Kind::Independent);
    for (size_t axis = 0; loop && axis < region.starts.size(); ++axis) {
      const Expr& start = region.starts[axis];
      const auto step = Facts().simplify(substitute(start, {{loop->variable, loop->variable + 1}}) - start).constant();
      moves = moves || (step && std::abs(*step) >= region.extents[axis] && !uses_definitions_of(start, loop->body));
    }
    return moves;
  };
  return overlapping == 1 && !tensor->may_overlap && std::ranges::all_of(site.loops, moves_on);
}

bool is_plain_sum(const Stmt& stmt) {
  const auto* atomic = stmt.as<Atomic>();
  return atomic && atomic->kind == Atomic::Kind::Add && !atomic->previous && atomic->order == MemoryOrder::Relaxed &&
         atomic->value->type == DType::Float32;
}

/// The store that a statement is, or that would hold its terms if it is such a sum.
std::optional<Store> as_store(const Stmt& stmt) {
  if (is_plain_sum(stmt)) return Store{stmt.as<Atomic>()->at, stmt.as<Atomic>()->value};
  return stmt.is<Store>() ? std::optional(*stmt.as<Store>()) : std::nullopt;
}

/// Sums may land in any order if the launch does nothing else to their tensor, and tells no other block of them.
bool is_only_added_to(const Buffer& tensor, const Stmt& body) {
  return !tensor->may_overlap && !any_of(body, [&](const Stmt& stmt) {
    const auto is_other_use = [&](const Access& access) {
      return root(access.buffer) == tensor && (access.kind != Access::Kind::Atomic || !is_plain_sum(stmt));
    };
    const Traits traits = traits_of(stmt);
    return std::max(traits.signals, traits.waits_for) >= Peers::OtherBlocks || stmt.is<Foreign>() ||
           (stmt.is<Atomic>() && !is_plain_sum(stmt)) || std::ranges::any_of(own_accesses(stmt), is_other_use);
  });
}

/// Without a producer, a block's loads and stores hide behind other blocks, so staging must not displace one.
int64_t room_for_staging(const Launch& launch, const Target& target) {
  const int64_t used = total_shared_bytes(launch.body);
  const int64_t blocks =
      team_with(launch.body, Team::Role::Producer)
          ? 1
          : std::clamp<int64_t>(blocks_in_shared_memory(used, target), 1, RegisterBudget::kMostBlocks);
  return std::min(target.shared_bytes, target.processor_shared_bytes / blocks - target.reserved_shared_bytes) -
         kSpareBytes - used;
}

class Stager {
 public:
  Stager(const Launch& launch, const Context& context)
      : launch_(launch), context_(context), room_(room_for_staging(launch, context.target)) {
    walk(launch.body, [&](const Stmt& stmt) {
      for (const Access& access : own_accesses(stmt)) accesses_[root(access.buffer)].push_back(access);
    });
  }

  /// A masked loop is staged in the blocks where the mask hides nothing, which are most of them.
  Stmt stage(const Stmt& stmt, const Site& site) {
    const Parallel& loop = *stmt.as<Parallel>();
    const auto* mask = loop.body.as<If>();
    const bool is_masked =
        mask && !mask->otherwise && !mask->condition->reads_memory && !uses(mask->condition, launch_.thread);
    const Expr is_whole = is_masked ? throughout(mask->condition, true, loop, site.facts) : boolean(true);
    if (!is_whole) return stmt;
    return stage_if(is_whole, is_masked ? duplicate(stmt.with(&Parallel::body, mask->then)) : stmt, stmt, site);
  }

 private:
  /// `stmt`, staged, where `condition` holds, and else `otherwise`. Just that if it cannot be staged.
  Stmt stage_if(const Expr& condition, const Stmt& stmt, const Stmt& otherwise, const Site& site) {
    const Parallel& loop = *stmt.as<Parallel>();
    const Layout& layout = loop.layout.value();
    const int warp_size = context_.target.warp_size;
    if (loop.annotated || loop.axes.size() != 2 || !layout.has_digits() || layout.is_replicated() ||
        threads_of(layout) != site.team || !site.team.are_whole(warp_size) || layout.slots() == 1 ||
        layout.threads() * layout.slots() != volume(layout.shape())) {
      return otherwise;
    }
    const Stmts body = statements_of(loop.body);
    for (size_t index = 0; index < body.size(); ++index) {
      const std::optional<Store> store = as_store(body[index]);
      if (!store || store->to.buffer->scope != Scope::Global) continue;
      const int bytes = bytes_of(store->to.buffer->type);
      const Digit run = layout.slot_digits().front();
      if (run.axis == kColumn && run.stride == 1 && run.extent * bytes >= Placement::kChunkBytes) continue;
      const auto region = stored_region(loop, store->to, site.facts, launch_);
      const auto boxes = find_boxes(layout, bytes, warp_size);
      if (!region || !boxes) continue;
      // A bulk store cannot start before its tensor, and a start that is read from memory might.
      Expr is_due = condition;
      for (const Expr& start : region->starts) is_due = both(is_due, site.facts.simplify(start >= 0));
      if (const std::string obstacle = bulk_obstacle(*region, true, site.facts.assuming(is_due), context_);
          !obstacle.empty()) {
        context_.report.skipped.push_back(
            {stmt.where(), store->to.buffer->name, "no bulk store", obstacle, volume(layout.shape()) * bytes});
        continue;
      }
      const int64_t slot_bytes = span_of(boxes->warp) * volume(boxes->extents) * bytes;
      const int64_t slots = std::min({int64_t{2}, span_of(boxes->box), room_ / slot_bytes});
      const Buffer& tensor = root(region->buffer);
      if (slots < 1 || !(body[index].is<Store>() ? is_only_access(*region, site, accesses_.at(tensor))
                                                 : is_only_added_to(tensor, launch_.body))) {
        continue;
      }
      room_ -= slots * slot_bytes;
      return when(site.facts.simplify(is_due), in_boxes(stmt, index, *region, *boxes, slots, site), otherwise);
    }
    return otherwise;
  }

  Stmt in_boxes(const Stmt& stmt, size_t position, const Region& region, const Boxes& boxes, int64_t slots,
                const Site& site) const {
    const Parallel& loop = *stmt.as<Parallel>();
    const SourceLocation& where = stmt.where();
    const DType type = region.buffer->type;
    const Shape shape{span_of(boxes.warp), boxes.extents[kRow], boxes.extents[kColumn]};
    const Buffer staging = changed(make_buffer(region.buffer->name + "_staging", type, Scope::Shared,
                                               {slots, shape[0], shape[1], shape[2]}, where),
                                   [&](BufferNode& node) {
                                     node.placement = {static_cast<int>(shape[2]) * bytes_of(type)};
                                     node.self_ordered = true;
                                   });
    Digits thread = on_next_axes(boxes.lane);
    thread.push_back({shape[0], 0, 1});

    const Var box("box");
    const auto corner = [&](const Expr& warp, int axis) {
      return digit_sum(boxes.warp, axis, warp) + digit_sum(boxes.box, axis, box);
    };
    const auto compute = [&](const Exprs& at) {
      Stmts body = statements_of(loop.body);
      body[position] = assign({staging, {box % slots, at[0], at[1], at[2]}}, as_store(body[position]).value().value,
                              body[position].where());
      return substitute(block(body), {{loop.axes[kRow], corner(at[0], kRow) + at[1]},
                                      {loop.axes[kColumn], corner(at[0], kColumn) + at[2]}});
    };
    const Expr warp = launch_.warp - site.team.first / context_.target.warp_size;
    Region to{region.buffer, region.at(Exprs{corner(warp, kRow), corner(warp, kColumn)}).indices, region.extents};
    for (int64_t& extent : to.extents) extent = extent == 1 ? 1 : &extent == &to.extents.back() ? shape[2] : shape[1];
    const BulkCopy send{.from = {staging, {box % slots, warp, 0, 0}, {1, 1, shape[1], shape[2]}}, .to = to};

    const bool adds = statements_of(loop.body)[position].is<Atomic>();
    const Stmt moves =
        rewrite_each<BulkMove>(bulk_moves(send, context_.target, where),
                               [&](const BulkMove&, const Stmt& move) { return move.with(&BulkMove::adds, adds); });

    const Layout layout(shape, thread, on_next_axes(boxes.slot), site.team.first);
    const StagedStore staged{.box = box,
                             .boxes = span_of(boxes.box),
                             .due = boolean(true),
                             .staging = staging,
                             .compute = parallel(shape, compute, where).with(&Parallel::layout, layout),
                             .send = moves};
    context_.report.copies.push_back({where, text("{} -> {}", staging->name, region.buffer->name),
                                      std::string(name_of(CopyInstruction::Bulk)),
                                      text("each warp {} boxes of {}x{}", adds ? "adds" : "stores", shape[1], shape[2]),
                                      volume(region.extents) * bytes_of(type)});
    return {staged, where};
  }

  const Launch& launch_;
  const Context& context_;
  int64_t room_;
  std::map<Buffer, std::vector<Access>, BufferOrder> accesses_;
};

}  // namespace

Launch stage_stores(Launch launch, const Context& context) {
  if (!context.target.has(CopyInstruction::Bulk) || !contains<Gemm>(launch.body)) return launch;
  Stager stager(launch, context);
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    return stmt.is<Parallel>() ? stager.stage(stmt, site) : stmt;
  });
  return launch;
}

}  // namespace tegula
