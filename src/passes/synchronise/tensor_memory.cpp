// What tensor memory and its products need of a launch.
//
// `plan_tensor_memory` gives each buffer its columns, and makes a team meet before one of its threads starts a product
// for all. It runs before `place_barriers`, which counts on those barriers.
//
// `signal_products` then builds each team's Queue::Matrix from phase barriers, which is how the unit tells its
// progress. Group g arrives on barrier g % kGroupsInFlight. No other pass has to know these signals.
#include <algorithm>
#include <bit>
#include <map>

#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/cost/resources.h"
#include "passes/shared/lift_barriers.h"
#include "passes/shared/rings.h"
#include "passes/shared/teams.h"
#include "passes/shared/tensor_tiles.h"
#include "passes/synchronise/synchronise.h"
#include "support/integers.h"

namespace tegula {
namespace {

constexpr int kGroupsInFlight = 4;

/// A block takes a power of two.
int allocated_columns(const Stmt& body) {
  constexpr unsigned kFewest = 32;
  return static_cast<int>(std::bit_ceil(std::max(static_cast<unsigned>(tensor_columns(body)), kFewest)));
}

/// A block that finds no free columns waits for one to end, for ever if that one waits for it in turn. The device does
/// not count columns when it places blocks, so shared memory is made to run out first.
void limit_resident_blocks(Launch& launch, const Context& context) {
  const Target& target = context.target;
  const int columns = allocated_columns(launch.body);
  const int blocks = target.tensor_columns / columns;
  context.report.schedule.push_back({launch.where, "tensor memory", text("{} columns", columns),
                                     text("at most {} block{} on each processor", blocks, blocks == 1 ? "" : "s")});
  launch.blocks_per_processor = std::min(launch.blocks_per_processor, blocks);
  if (blocks_in_shared_memory(launch.shared_bytes, target) <= blocks) return;
  launch.shared_bytes =
      round_up(target.processor_shared_bytes / (blocks + 1) - target.reserved_shared_bytes + 1, Placement::kLineBytes);
}

/// The unit keeps products on one accumulator in order only if they have one shape. These get several.
BufferSet sums_of_several_shapes(const Stmt& body) {
  std::map<Buffer, const MatrixUnit*, BufferOrder> units;
  BufferSet several;
  walk(body, [&](const Stmt& stmt) {
    if (!is_tensor_gemm(stmt)) return;
    const Gemm& gemm = *stmt.as<Gemm>();
    if (units.try_emplace(gemm.c.buffer, gemm.unit).first->second != gemm.unit || !gemm.c.is_whole())
      several.insert(gemm.c.buffer);
  });
  return several;
}

/// A shared buffer after all those that are planned.
Buffer at_end(Launch& launch, const Buffer& buffer) {
  const int64_t offset = round_up(launch.shared_bytes, Placement::kChunkBytes);
  launch.shared_bytes = offset + storage_bytes(buffer);
  return changed(buffer, [&](BufferNode& node) { node.offset = offset; });
}

class ProductQueue {
 public:
  explicit ProductQueue(Launch& launch)
      : barriers_(at_end(launch, changed(make_buffer("products_done", DType::UInt64, Scope::Shared, {kGroupsInFlight}),
                                         [](BufferNode& node) { node.arrivals.assign(kGroupsInFlight, 1); }))),
        count_{make_buffer("products", DType::Int32, Scope::Local, {1}), {0}} {}

  Stmt set_up(const SourceLocation& where) const {
    return block({{Allocate{count_.buffer}, where}, assign(count_, 0, where)});
  }

  Stmt commit(const SourceLocation& where) const {
    return block({{Arrive{.barrier = {barriers_, {load(count_) % kGroupsInFlight}}, .after_products = true}, where},
                  assign(count_, (load(count_) + 1) % kPeriod, where)});
  }

  /// A group before the first has the parity 1, which a fresh barrier lets pass.
  Stmt wait(int pending, const SourceLocation& where) const {
    if (pending >= kGroupsInFlight) return {};
    const Expr group = (load(count_) + (kPeriod - 1 - pending)) % kPeriod;
    return {AwaitPhase{{barriers_, {group % kGroupsInFlight}}, group / kGroupsInFlight}, where};
  }

 private:
  static constexpr int kPeriod = 2 * kGroupsInFlight;
  Buffer barriers_;
  Element count_;  ///< Of the groups so far, round and round.
};

}  // namespace

Launch plan_tensor_memory(Launch launch, const Context& context) {
  const BufferSet residents = context.target.tensor_columns > 0 ? tensor_residents(launch.body) : BufferSet();
  if (residents.empty()) return launch;
  BufferMap planned;
  int64_t column = 0;
  for (const Buffer& buffer : residents) {
    planned[buffer] = changed(buffer, [&](BufferNode& node) { node.offset = column; });
    column += tensor_columns(buffer);
  }
  limit_resident_blocks(launch, context);
  launch.body = replace_buffers(launch.body, planned);
  const BufferSet unordered = sums_of_several_shapes(launch.body);
  launch.body = rewrite(launch.body, [&](const Stmt& stmt) {
    if (!is_asynchronous_gemm(stmt)) return stmt;
    // A phase barrier is reused only once every thread has seen its last phase end.
    const int pending = unordered.contains(stmt.as<Gemm>()->c.buffer) ? 0 : kGroupsInFlight - 1;
    return block({{Wait{Queue::Matrix, pending}, stmt.where()}, {Barrier{}, stmt.where()}, stmt});
  });
  return launch;
}

Launch signal_products(Launch launch, const Context& context) {
  if (context.target.tensor_columns == 0 || tensor_residents(launch.body).empty()) return launch;
  const SourceLocation& where = launch.where;
  std::map<Threads, ProductQueue> queues;
  Stmt body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    if (!stmt.is<Commit, Wait>() || traits_of(stmt).queue != Queue::Matrix) return stmt;
    const ProductQueue& queue = queues.try_emplace(site.team, launch).first->second;
    return stmt.is<Commit>() ? queue.commit(stmt.where()) : queue.wait(stmt.as<Wait>()->pending, stmt.where());
  });
  for (const auto& entry : queues) body = block({entry.second.set_up(where), body});

  // The consumers have seen every product end, and a team that has traded registers must not join the others again.
  const Element slot{at_end(launch, make_buffer("tensor_memory", DType::UInt32, Scope::Shared, {1})), {0}};
  const bool paired = any_of(body, is_paired);
  const Stmt free =
      block({{Fence{Fence::Kind::AfterSync}, where}, {FreeTensors{slot, allocated_columns(body), paired}, where}});
  const Stmt meeting =
      paired ? block({{ClusterStep{ClusterStep::Kind::Arrive}, where}, {ClusterStep{ClusterStep::Kind::Wait}, where}})
             : Stmt(Barrier{}, where);
  const Stmt end = block({meeting, when(equal(launch.warp, 0), free)});
  const Stmt consumer = team_with(body, Team::Role::Consumer);
  launch.body = consumer ? replace_team(body, consumer.with(&Team::body, block({consumer.as<Team>()->body, end})))
                         : block({body, end});
  return launch;
}

}  // namespace tegula
