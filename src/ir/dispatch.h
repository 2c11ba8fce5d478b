// For the few files that treat every kind of statement alike.
#pragma once

#include "ir/stmt.h"

namespace tegula {

template <class... Nodes, class Action>
void dispatch_among(const Stmt& stmt, const Action& action) {
  const auto attempt = [&](const auto* node) { return node && (action(*node), true); };
  if (!(attempt(stmt.as<Nodes>()) || ...)) internal_error("a statement of unknown kind", stmt.where());
}

/// Calls `action` with the node of a statement that is not null.
template <class Action>
void dispatch(const Stmt& stmt, const Action& action) {
  dispatch_among<Block, Store, For, If, Let, Allocate, Parallel, Move, While, Jump, Atomic, Shuffle, Print, Assert,
                 Assume, Copy, Fill, Gemm, Reduce, Scan, Update, Combine, Team, Barrier, Arrive, AwaitPhase, Commit,
                 Wait, Fence, RingStep, BulkMove, MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply>(stmt, action);
}

template <class Value>
concept HasFields = requires(Value value) {
  value.fields();
};

}  // namespace tegula
