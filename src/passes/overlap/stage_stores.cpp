// Sends a tile to global memory by bulk stores, where its loop's layout would otherwise scatter short runs, as an
// accumulator's does. Each warp cuts its share into small boxes, and for each one computes the values, writes them to
// a staging slot of its own and starts the store. No barrier is wider than a warp.
//
// Atomic sums of floats leave the same way, as bulk reductions, which no thread waits for. Where rows are so misaligned
// that every store is of one narrow element, the warp itself sends each box, row by row.
#include <algorithm>
#include <map>
#include <utility>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "analysis/ownership.h"
#include "ir/loops.h"
#include "passes/cost/resources.h"
#include "passes/overlap/boxes.h"
#include "passes/overlap/corners.h"
#include "passes/overlap/overlap.h"
#include "passes/shared/bulk_copies.h"
#include "passes/shared/in_place_calls.h"
#include "passes/shared/teams.h"
#include "passes/shared/unordered_stores.h"

namespace tegula {
namespace {

/// Room for barriers, and for the gaps that alignment leaves.
constexpr int64_t kSpareBytes = 1024;

/// The store that a statement is, or that would hold its terms if it is such a sum.
std::optional<Store> as_store(const Stmt& stmt) {
  if (is_plain_sum(stmt)) return Store{stmt.as<Atomic>()->at, stmt.as<Atomic>()->value};
  return stmt.is<Store>() ? std::optional(*stmt.as<Store>()) : std::nullopt;
}

/// Whether two neighbours in a row are sure to make an aligned word, or each element does.
bool stores_words(const Region& region, const Facts& facts) {
  const int bytes = bytes_of(region.buffer->type);
  if (bytes >= kRegisterBytes) return true;
  Exprs steps = strides_of(region.buffer);
  if (!facts.prove(equal(steps.back(), 1))) return true;  // Its rows would fill no sectors either.
  steps.back() = region.starts.back();
  return base_alignment(region.buffer) >= 2 * bytes &&
         std::ranges::all_of(steps, [&](const Expr& step) { return facts.divisible(step, 2); });
}

/// Whether a store of a loop's body may wait until the rest of that has run.
bool may_come_last(Stmts body, size_t position) {
  const Effects store = effects_of(std::exchange(body[position], {}));
  const Effects rest = effects_of(block(body));
  const auto is_stored = [&](const Buffer& buffer) { return store.clobbers(buffer); };
  return std::ranges::none_of(rest.reads, is_stored) && std::ranges::none_of(rest.writes, is_stored);
}

/// Whether each iteration of `reader` runs only in the warp that runs the same one of `writer`.
bool have_same_warps(const Layout& reader, const Layout& writer, int warp_size) {
  if (reader.shape() != writer.shape()) return false;
  const auto warp_at = [&](const Layout& layout, int64_t place) {
    return (layout.first_thread() + place / layout.slots()) / warp_size;
  };
  std::vector<int64_t> warps(volume(writer.shape()));
  for (int64_t place = 0; place < std::ssize(writer.table()); ++place) {
    if (writer.table()[place] != kHole) warps[writer.table()[place]] = warp_at(writer, place);
  }
  for (int64_t place = 0; place < std::ssize(reader.table()); ++place) {
    if (reader.table()[place] != kHole && warps[reader.table()[place]] != warp_at(reader, place)) return false;
  }
  return true;
}

/// One store of a loop, cut into boxes that pass through `staging`.
struct BoxedStore {
  Stmt loop;
  size_t position;  ///< In the loop's body.
  Region region;
  Boxes boxes;
  Buffer staging;
  Threads team;
  Var box{"box"};

  Expr slot() const { return box % staging->shape[0]; }
  Expr corner(const Expr& warp, int axis) const {
    return digit_sum(boxes.warp, axis, warp) + digit_sum(boxes.box, axis, box);
  }
  Element element(const Expr& warp, const Expr& row, const Expr& column) const {
    return region.at(Exprs{corner(warp, kRow) + row, corner(warp, kColumn) + column});
  }
  Element staged(const Exprs& at) const { return {staging, {slot(), at[0], at[1], at[2]}}; }

  /// A loop over the warps, and the rows and columns of each one's box.
  Stmt over_boxes(const Digits& lanes, const Digits& slots, const std::function<Stmt(const Exprs&)>& body) const {
    const Shape shape{span_of(boxes.warp), boxes.extents[kRow], boxes.extents[kColumn]};
    Digits thread = on_next_axes(lanes);
    thread.push_back({shape[0], 0, 1});
    return parallel(shape, body, loop.where())
        .with(&Parallel::layout, Layout(shape, thread, on_next_axes(slots), team.first));
  }

  /// The loop's own work for one box, with the store going to `staging`.
  Stmt compute() const {
    const Parallel& own = *loop.as<Parallel>();
    return over_boxes(boxes.lane, boxes.slot, [&](const Exprs& at) {
      Stmts body = statements_of(own.body);
      body[position] = assign(staged(at), as_store(body[position]).value().value, body[position].where());
      return substitute(block(body), {{own.axes[kRow], corner(at[0], kRow) + at[1]},
                                      {own.axes[kColumn], corner(at[0], kColumn) + at[2]}});
    });
  }
};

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
    std::map<const void*, Region> tiles;  // What a store covers in all the iterations of its loop.
    walk(launch.body, [&](const Stmt& stmt) {
      const auto* loop = stmt.as<Parallel>();
      if (const auto* store = loop && loop->axes.size() == 2 ? loop->body.as<Store>() : nullptr) {
        if (const auto region = stored_region(*loop, store->to, {}, launch)) tiles.emplace(loop->body.id(), *region);
      }
      for (Access access : own_accesses(stmt)) {
        if (const auto tile = tiles.find(stmt.id()); tile != tiles.end() && access.kind == Access::Kind::Write)
          access = {access.kind, access.buffer, tile->second.starts, tile->second.extents};
        accesses_[root(access.buffer)].push_back(access);
      }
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
        const bool gains = body[index].is<Store>() && !stores_words(*region, site.facts) && may_come_last(body, index);
        if (const Buffer staging =
                gains ? staging_for(region->buffer, *boxes, site.team, false, stmt.where()) : nullptr)
          return when(site.facts.simplify(condition), by_threads({stmt, index, *region, *boxes, staging, site.team}),
                      otherwise);
        continue;
      }
      const Buffer& tensor = root(region->buffer);
      const bool is_safe = body[index].is<Store>() ? is_only_access(*region, site, accesses_.at(tensor))
                                                   : is_only_added_to(tensor, launch_.body);
      const Buffer staging = is_safe ? staging_for(region->buffer, *boxes, site.team, true, stmt.where()) : nullptr;
      if (!staging) continue;
      const Stmt staged = in_bulk({stmt, index, *region, *boxes, staging, site.team});
      return block({overtakes_other_warps(otherwise, tensor, site.team) ? Stmt(Barrier{}, stmt.where()) : Stmt(),
                    when(site.facts.simplify(is_due), staged, otherwise)});
    }
    return otherwise;
  }

  /// Whether, in a call that works in place, a warp may store to `output` what another has yet to read. Once the store
  /// is a bulk one, no later pass can tell which warp has which element.
  bool overtakes_other_warps(const Stmt& store, const Buffer& output, const Threads& team) const {
    const BufferSet inputs = overwritten_inputs({.writes = {output}}, context_);
    const Parallel& writer = *store.as<Parallel>();
    std::vector<BufferSet> unordered;  // What each loop of such reads fills.
    bool is_reached = inputs.empty();
    walk(launch_.body, [&](const Stmt& stmt) {
      if (is_reached || !stmt.is<Parallel, Gemm>()) return;
      const Effects effects = effects_of(stmt);
      // A barrier stands between the load of a shared tile and its use.
      const auto is_used = [&](const Buffer& tile) {
        return tile->scope == Scope::Shared && effects.reads.contains(tile);
      };
      std::erase_if(unordered, [&](const BufferSet& filled) { return std::ranges::any_of(filled, is_used); });
      is_reached = stmt.id() == store.id();
      const auto* reader = stmt.as<Parallel>();
      if (is_reached || !reader || !team.contains(threads_of(reader->layout.value()))) return;
      const auto is_read_elsewhere = [&](const Buffer& input) {
        return effects.reads.contains(input) && !effects.writes.contains(input) &&
               !(have_same_warps(reader->layout.value(), writer.layout.value(), context_.target.warp_size) &&
                 take_same_steps(*reader, input, writer, output));
      };
      if (std::ranges::any_of(inputs, is_read_elsewhere)) unordered.push_back(effects.writes);
    });
    return !unordered.empty();
  }

  /// New slots while there is room, and then those of an earlier store like this one, which it waits for. Else null.
  Buffer staging_for(const Buffer& tensor, const Boxes& boxes, const Threads& team, bool is_bulk,
                     const SourceLocation& where) {
    const Shape slot{span_of(boxes.warp), boxes.extents[kRow], boxes.extents[kColumn]};
    const int64_t slot_bytes = volume(slot) * bytes_of(tensor->type);
    const int64_t slots = std::min({int64_t{is_bulk ? 2 : 1}, span_of(boxes.box), room_ / slot_bytes});
    Buffer& staging = latest_[{team, tensor->type, slot, is_bulk}];
    if (slots < 1) return staging;
    room_ -= slots * slot_bytes;
    return staging = changed(make_buffer(tensor->name + "_staging", tensor->type, Scope::Shared,
                                         {slots, slot[0], slot[1], slot[2]}, where),
                             [&](BufferNode& node) {
                               node.placement = {static_cast<int>(slot[2]) * bytes_of(tensor->type)};
                               node.self_ordered = true;
                             });
  }

  Stmt in_bulk(const BoxedStore& store) const {
    const SourceLocation& where = store.loop.where();
    const Expr warp = launch_.warp - store.team.first / context_.target.warp_size;
    const int64_t rows = store.boxes.extents[kRow], columns = store.boxes.extents[kColumn];
    Region to{store.region.buffer, store.element(warp, 0, 0).indices, store.region.extents};
    for (int64_t& extent : to.extents) extent = extent == 1 ? 1 : &extent == &to.extents.back() ? columns : rows;
    const BulkCopy send{.from = {store.staging, {store.slot(), warp, 0, 0}, {1, 1, rows, columns}}, .to = to};
    const bool adds = statements_of(store.loop.as<Parallel>()->body)[store.position].is<Atomic>();
    const Stmt moves =
        rewrite_each<BulkMove>(bulk_moves(send, context_.target, where),
                               [&](const BulkMove&, const Stmt& move) { return move.with(&BulkMove::adds, adds); });
    context_.report.copies.push_back({where, text("{} -> {}", store.staging->name, to.buffer->name),
                                      std::string(name_of(CopyInstruction::Bulk)),
                                      text("each warp {} boxes of {}x{}", adds ? "adds" : "stores", rows, columns),
                                      volume(store.region.extents) * bytes_of(to.buffer->type)});
    return {StagedStore{store.box, span_of(store.boxes.box), boolean(true), store.staging, store.compute(), moves},
            where};
  }

  /// Each warp reads its box back row by row, so that its narrow stores at least fill whole sectors.
  Stmt by_threads(const BoxedStore& store) const {
    const SourceLocation& where = store.loop.where();
    const Layout by_rows = Layout::coalesced(store.boxes.extents, context_.target.warp_size, 1);
    const Stmt send = store.over_boxes(by_rows.thread_digits(), by_rows.slot_digits(), [&](const Exprs& at) {
      return assign(store.element(at[0], at[1], at[2]), load(store.staged(at)), where);
    });
    const Stmt barrier(Barrier{Barrier::Span::Warp}, where);
    const Stmt steps = block({barrier, store.compute(), barrier, send});
    return {For{store.box, span_of(store.boxes.box), steps, For::Kind::Independent, For::kUnrollFully}, where};
  }

  const Launch& launch_;
  const Context& context_;
  int64_t room_;
  std::map<std::tuple<Threads, DType, Shape, bool>, Buffer> latest_;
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
