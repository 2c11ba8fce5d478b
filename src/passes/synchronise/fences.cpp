#include "passes/synchronise/fences.h"

#include <algorithm>

#include "analysis/effects.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/shared/gemm_layouts.h"

namespace tegula {

Stmt with_proxy_fences(const Stmt& body) {
  BufferSet read_by_engines;
  BufferSet read_by_threads;
  walk(body, [&](const Stmt& stmt) {
    if (const auto* gemm = stmt.as<Gemm>()) {
      for (const Role role : {Role::A, Role::B}) {
        (reads_in_place(*gemm, role) ? read_by_engines : read_by_threads)
            .insert(root(OperandView(*gemm, role).region.buffer));
      }
      return;
    }
    for (const Access& access : stmt.is<Wait>() ? std::vector<Access>() : own_accesses(stmt)) {
      if (access.kind != Access::Kind::Read || access.buffer->scope != Scope::Shared) continue;
      (stmt.is<BulkCopy, TensorSpread>() ? read_by_engines : read_by_threads).insert(root(access.buffer));
    }
  });
  const auto any_in = [](const auto& buffers, const BufferSet& set) {
    return std::ranges::any_of(buffers, [&](const Buffer& buffer) { return set.contains(buffer); });
  };
  const std::function<Stmt(const Stmt&)> fence = [&](const Stmt& stmt) {
    const Stmt proxy(Fence{Fence::Kind::AsyncProxy}, stmt.where());
    if (const auto* step = stmt.as<RingStep>()) {
      return step->kind == RingStep::Kind::Release && any_in(step->tiles, read_by_threads) ? block({proxy, stmt})
                                                                                           : stmt;
    }
    if (stmt.is<BulkCopy, Gemm>() || starts_loads(stmt)) return stmt;
    if (stmt.is<Block>() ||
        (!stmt.is<Parallel>() && (is_collective(stmt) || any_of(stmt, signals_team) || any_of(stmt, starts_loads))))
      return map_fields(stmt, {.stmt = fence});
    return any_in(effects_of(stmt).writes, read_by_engines) ? block({stmt, proxy}) : stmt;
  };
  return fence(body);
}

}  // namespace tegula
