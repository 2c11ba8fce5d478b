// What a launch says about the launches around it, and what the blocks of its clusters do together.
#pragma once

#include "builder/copies.h"

namespace tegula::builder {

/// Follows `open_launch`. `name` may be empty, and `cluster` has three extents.
void describe_launch(Builder& builder, const std::string& name, const Shape& cluster);
void depend_on_grid(Builder& builder, bool waits);

/// Three extents, which are 1 without clusters.
Shape cluster_shape(Builder& builder);
Expr cluster_rank(Builder& builder);
void step_cluster(Builder& builder, ClusterStep::Kind kind);
/// The running thread arrives on the phase barrier of the block whose rank is `block`.
void arrive_at(Builder& builder, const Operand& barrier, const Expr& block);
/// Copies between shared buffers, into that of `block`. One arrival on its `barrier` then follows.
void send(Builder& builder, const Operand& from, const Operand& to, const Expr& block,
          const std::optional<Operand>& barrier, const CopyOptions& options);

// In these loads, each block whose rank is a bit of `receivers` gets the tile that the first of them names.
void copy_to_receivers(Builder& builder, const Operand& from, const Operand& to, int receivers,
                       const CopyOptions& options);
void start_multicast(Builder& builder, const Operand& from, const Operand& to, const Operand& barrier, int receivers,
                     Eviction eviction);

}  // namespace tegula::builder
