#include "builder/launches.h"

#include <algorithm>
#include <bit>

#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

constexpr int64_t kLargestCluster = 16;

Expr checked_rank(Builder& builder, const Expr& block) {
  const int64_t size = volume(cluster_shape(builder));
  Expr rank = builder.snapshot("rank", cast(DType::Int32, as_index(block, "a block's rank", builder.where)));
  if (builder.top().reachable && builder.facts().prove(either(rank < 0, rank >= size))) {
    throw Error(builder.where, "there is no block `{}` in a cluster of {}", to_string(block), size)
        .hint("give the cluster's shape as T.Kernel(cluster_dims=...)");
  }
  return rank;
}

/// A launch without clusters has clusters of one block, which the device need not know until they are used.
void use_cluster(Builder& builder, std::string_view operation) {
  builder.require_team(operation);
  Launch& launch = builder.launch(operation);
  launch.cluster.resize(launch.grid.size(), 1);
}

Expr is_receiver(const Launch& launch, int receivers) {
  if (receivers + 1 == 1 << volume(launch.cluster)) return boolean(true);
  return equal(binary(Op::ShiftRight, receivers, launch.rank()) % 2, 1);
}

/// `index` as the first of the receivers computes it.
Expr as_first_receiver(Builder& builder, const Expr& index, int receivers) {
  const Launch& launch = builder.launch("a multicast");
  const Exprs digits = unravel(std::countr_zero<unsigned>(receivers), {launch.cluster.rbegin(), launch.cluster.rend()});
  return rewrite(index, [&](const Expr& part) -> Expr {
    if (part->op != Op::Variable) return part;
    for (size_t axis = 0; axis < launch.cluster.size(); ++axis) {
      const int64_t width = launch.cluster[axis];
      if (width > 1 && same(part, launch.blocks[axis])) return part / width * width + digits.rbegin()[axis];
    }
    for (const Frame& frame : builder.frames()) {
      for (const Stmt& stmt : statements_of(block(frame.body))) {
        const auto* let = stmt.as<Let>();
        if (let && same(let->variable, part)) return as_first_receiver(builder, let->value, receivers);
      }
    }
    return part;
  });
}

bool reads_own_memory(const Expr& index) {
  bool found = false;
  walk_loads(index, [&](const Expr& load) { found |= load->buffer->scope != Scope::Global; });
  return found;
}

/// The source of a multicast, for a block that loads it by itself. Empty if only the first receiver can know it.
std::optional<Operand> source_for(Builder& builder, Operand from, const Operand& to, int receivers) {
  use_cluster(builder, "a multicast");
  const Launch& launch = builder.launch("a multicast");
  if (from.buffer->scope != Scope::Global || to.buffer->scope != Scope::Shared) {
    throw Error(builder.where, "cluster_mask is for a load from global to shared memory, not from `{}` to `{}`",
                from.name(), to.name());
  }
  if (receivers <= 0 || receivers >> volume(launch.cluster) != 0) {
    throw Error(builder.where, "cluster_mask={:#b} must name some of the {} blocks of a cluster", receivers,
                volume(launch.cluster));
  }
  for (Expr& start : from.starts) {
    const Expr theirs = as_first_receiver(builder, start, receivers);
    if (reads_own_memory(theirs)) return std::nullopt;
    if (!same(theirs, start)) start = select(is_receiver(launch, receivers), theirs, start);
  }
  return from;
}

}  // namespace

void describe_launch(Builder& builder, const std::string& name, const Shape& cluster) {
  Launch& launch = builder.launch("a cluster");
  launch.name = name;
  if (volume(cluster) == 1) return;
  if (volume(cluster) > kLargestCluster) {
    throw UnsupportedError(builder.where, "a cluster has at most {} blocks, not {}", kLargestCluster,
                           describe(cluster));
  }
  launch.cluster = {cluster.begin(), cluster.begin() + std::ssize(launch.grid)};
  for (int axis = 0; axis < std::ssize(cluster); ++axis) {
    const Expr extent = builder.block_extent(axis);
    const Assert fits{
        equal(extent % cluster[axis], 0),
        text("the grid's extent `{}` must be a multiple of the cluster's, {}", to_string(extent), cluster[axis])};
    if (fits.condition.is(0)) throw Error(builder.where, "{}", fits.message);
    builder.emit(builder.require(fits));
  }
}

void depend_on_grid(Builder& builder, bool waits) {
  builder.require_team(waits ? "T.pdl_sync" : "T.pdl_trigger");
  builder.emit({GridDependency{waits ? GridDependency::Kind::Wait : GridDependency::Kind::Trigger}, builder.where});
}

Shape cluster_shape(Builder& builder) {
  Shape shape = builder.launch("a question about the cluster").cluster;
  shape.resize(3, 1);
  return shape;
}

Expr cluster_rank(Builder& builder) { return builder.launch("T.block_rank_in_cluster").rank(); }

void step_cluster(Builder& builder, ClusterStep::Kind kind) {
  use_cluster(builder, "a cluster's barrier");
  builder.emit({ClusterStep{kind}, builder.where});
}

void arrive_at(Builder& builder, const Operand& barrier, const Expr& block) {
  use_cluster(builder, "T.mbarrier_arrive");
  const Expr rank = checked_rank(builder, block);
  builder.emit({Arrive{.barrier = barrier_at(builder, barrier, "T.mbarrier_arrive"), .block = rank}, builder.where});
}

void send(Builder& builder, const Operand& from, const Operand& to, const Expr& block,
          const std::optional<Operand>& barrier, const CopyOptions& options) {
  use_cluster(builder, "T.copy_cluster");
  if (from.buffer->scope != Scope::Shared || to.buffer->scope != Scope::Shared) {
    throw Error(builder.where, "dst_block is for a copy between shared buffers, not from `{}` to `{}`", from.name(),
                to.name());
  }
  const Expr rank = agreed(builder, checked_rank(builder, block), "dst_block", builder.where);
  // The other block's buffer is one of its own, which the source cannot overlap.
  Operand theirs = to;
  theirs.buffer = changed(to.buffer, [](BufferNode& node) { node.base = nullptr; });
  builder.open(Frame::Kind::Operand).buffers.insert(theirs.buffer);
  copy(builder, from, theirs, options);
  const Stmt loops = rewrite_each<Copy>(tegula::block(builder.take().body),
                                        [](const Copy&, const Stmt& stmt) { return as_parallel(stmt); });
  builder.append(rewrite_each<Store>(loops, [&](const Store& store, const Stmt& stmt) {
    if (store.to.buffer != theirs.buffer) return stmt;
    return Stmt(Send{{to.buffer, store.to.indices}, store.value, rank}, stmt.where());
  }));
  if (!barrier || builder.top().threads.empty()) return;
  const Arrive arrival{.barrier = barrier_at(builder, *barrier, "T.copy_cluster"), .block = rank};
  builder.emit({Barrier{}, builder.where});
  builder.emit(
      when(equal(builder.launch("T.copy_cluster").thread, builder.top().threads.front()), {arrival, builder.where}));
}

// Each block makes the load itself, so it is pipelined like any other, and no block overwrites a tile that another
// still reads.
void copy_to_receivers(Builder& builder, const Operand& from, const Operand& to, int receivers,
                       const CopyOptions& options) {
  const std::optional<Operand> source = source_for(builder, from, to, receivers);
  if (!source) {
    throw UnsupportedError(builder.where, "with cluster_mask, T.copy_cluster cannot index `{}` by a variable or a tile",
                           from.name())
        .hint("compute the index from the block's indices, or use T.tma_copy(cluster_mask=...) or T.copy");
  }
  copy(builder, *source, to, options);
}

void start_multicast(Builder& builder, const Operand& from, const Operand& to, const Operand& barrier, int receivers,
                     Eviction eviction) {
  const Operand source = source_for(builder, from, to, receivers).value_or(from);
  const Expr receives = is_receiver(builder.launch("T.tma_copy"), receivers);
  builder.open(Frame::Kind::Operand);
  start_bulk_copy(builder, source, to, barrier, eviction);
  builder.append(rewrite_each<BulkCopy>(block(builder.take().body), [&](const BulkCopy& copy, const Stmt& stmt) {
    return when(receives, stmt.with(&BulkCopy::receivers, receivers), {copy, stmt.where()});
  }));
}

}  // namespace tegula::builder
