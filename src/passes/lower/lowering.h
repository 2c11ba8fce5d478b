// What the passes that lower to thread level share, mostly the parts of `lower_tiles`.
#pragma once

#include "analysis/dependence.h"
#include "analysis/liveness.h"
#include "passes/lower/early_reads.h"
#include "passes/shared/context.h"

namespace tegula {

/// Where a statement is being lowered.
struct Lowering {
  const Launch& launch;
  const Context& context;
  const Site& site;
  const Liveness& liveness;
  EarlyReads& early_reads;
  const Dependence& on_lane;

  /// The running thread's number, counted from `first`.
  Expr thread_from(int first) const;
};

/// A Parallel that has a layout, as each thread's loop over its slots. Adds the instructions that it uses to `methods`.
Stmt lower_loop(const Stmt& loop, const Lowering& lowering, std::vector<std::string>& methods);
/// A statement outside every Parallel, with its elements of fragments turned into slots.
Stmt lower_fragment_uses(const Stmt& stmt, const Site& site);
/// A GEMM as its unit's instructions, with the loads of any operands that they take from registers.
Stmt lower_gemm(const Stmt& gemm, const Lowering& lowering);
/// The operand of an instruction that reads a swizzled shared tile from `start` on.
MatrixMultiply::Operand shared_operand(const Element& start, bool k_major);
/// A GEMM that sums in tensor memory, a TensorCopy and a TensorSpread.
Stmt lower_tensor_gemm(const Stmt& gemm, const Lowering& lowering);
Stmt lower_tensor_copy(const Stmt& copy, const Lowering& lowering);
Stmt lower_tensor_spread(const Stmt& spread, const Lowering& lowering);
/// `stmt`, run by the one thread that starts the team's products in tensor memory.
Stmt by_issuing_thread(const Stmt& stmt, const Lowering& lowering);
/// Zeroes an accumulator or an operand of a matrix unit.
Stmt clear_registers(const Buffer& registers, const SourceLocation& where);
/// Rolls the loops that are too long to unroll, and refuses what then cannot work.
Stmt limit_unrolling(const Stmt& body, const Target& target);

inline bool has_only_addresses(const Stmt& stmt) {
  return stmt
      .is<Move, BulkMove, MatrixLoad, MatrixStore, MatrixMultiply, TensorMove, TensorSpread, Arrive, AwaitPhase>();
}

}  // namespace tegula
