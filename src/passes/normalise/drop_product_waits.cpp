// Takes a program that is written for one generation's asynchronous products back to plain GEMMs, where it loses
// nothing by that. Its loops can then be pipelined, and any unit can take it.
//
//   gemm(a, b, sums, signalled); arrive(done, after_products); await(done)   =>   gemm(a, b, sums)
//
// Tensor memory that only such GEMMs use, as a whole, becomes a fragment. Runs before anything looks at barriers.
#include <algorithm>
#include <map>
#include <optional>

#include "analysis/effects.h"
#include "ir/traits.h"
#include "passes/normalise/normalise.h"
#include "passes/shared/tensor_tiles.h"

namespace tegula {
namespace {

bool follows_products(const Stmt& stmt) { return stmt.is<Arrive>() && stmt.as<Arrive>()->after_products; }

bool awaits_own_products(const Stmt& first, const Stmt& second) {
  if (!follows_products(first) || !second.is<AwaitPhase>()) return false;
  const Element& barrier = first.as<Arrive>()->barrier;
  return same(load(barrier), load(second.as<AwaitPhase>()->barrier));
}

/// The barriers on which products arrive, if that passes no news between threads; else nothing.
std::optional<BufferSet> private_barriers(const Stmt& body) {
  struct Counts {
    int uses = 0, arrivals = 0, pairs = 0;
  };
  std::map<Buffer, Counts, BufferOrder> counts;
  walk(body, [&](const Stmt& stmt) {
    visit_fields(stmt, {.buffer = [&](const Buffer& buffer) { ++counts[root(buffer)].uses; }});
    if (follows_products(stmt)) ++counts[root(stmt.as<Arrive>()->barrier.buffer)].arrivals;
    const Stmts sequence = stmt.is<Block>() ? statements_of(stmt) : Stmts();
    for (size_t index = 1; index < sequence.size(); ++index) {
      if (awaits_own_products(sequence[index - 1], sequence[index]))
        ++counts[root(sequence[index].as<AwaitPhase>()->barrier.buffer)].pairs;
    }
  });
  BufferSet barriers;
  for (const auto& [buffer, count] : counts) {
    if (count.arrivals == 0) continue;
    const bool is_paired = count.pairs == count.arrivals && count.uses == 2 * count.pairs;
    if (std::ranges::max(buffer->arrivals) > 1 || !(is_paired || count.uses == count.arrivals)) return std::nullopt;
    barriers.insert(buffer);
  }
  return barriers;
}

Stmt with_fragments_for_tensors(const Stmt& body) {
  BufferSet whole = buffers_in(body);
  std::erase_if(whole, [](const Buffer& buffer) { return !buffer->asks_for_tensor_memory || buffer->order; });
  walk(whole.empty() ? Stmt() : body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      const bool is_matrix = stmt.is<Gemm, Copy, Fill>() && !access.buffer->base && access.extents.size() == 2;
      if (!is_matrix || !Region{access.buffer, access.starts, access.extents}.is_whole())
        whole.erase(root(access.buffer));
    }
  });
  BufferMap fragments;
  for (const Buffer& buffer : whole) {
    fragments[buffer] = changed(buffer, [](BufferNode& node) {
      node.scope = Scope::Fragment;
      node.asks_for_tensor_memory = false;
    });
  }
  return replace_buffers(body, fragments);
}

/// A product in tensor memory is the whole team's, so a count of groups that one warpgroup keeps says nothing of it.
Stmt without_queue_steps(const Stmt& body) {
  return rewrite(body, [](const Stmt& stmt) {
    if (stmt.is<Commit, Wait>() && traits_of(stmt).queue == Queue::Matrix) return Stmt();
    return stmt.is<Gemm>() ? stmt.with(&Gemm::user_waits, false) : stmt;
  });
}

void refuse_without_tensor_memory(const Stmt& stmt, const Target& target) {
  if (target.tensor_columns > 0 || !needs_tensor_memory(stmt)) return;
  throw UnsupportedError(stmt.where(), "{} has no tensor memory, which {} need", target.name,
                         is_paired(stmt) ? "products of two blocks" : "these scales")
      .hint(text("use cuda:sm_100a+tcgen05, or {}", is_paired(stmt) ? "leave out use_2cta" : "T.gemm_blockscaled"));
}

}  // namespace

Launch drop_product_waits(Launch launch, const Context& context) {
  if (context.target.tensor_columns > 0) launch.body = without_queue_steps(launch.body);
  const auto is_by_hand = [](const Stmt& stmt) {
    const auto* gemm = stmt.as<Gemm>();
    return gemm ? gemm->signalled || gemm->c.buffer->asks_for_tensor_memory : follows_products(stmt);
  };
  if (any_of(launch.body, needs_tensor_memory)) {
    walk(launch.body, [&](const Stmt& stmt) { refuse_without_tensor_memory(stmt, context.target); });
    return launch;
  }
  if (!any_of(launch.body, is_by_hand)) return launch;
  const std::optional<BufferSet> barriers = private_barriers(launch.body);
  if (!barriers) return launch;
  launch.body = rewrite(launch.body, [&](const Stmt& stmt) {
    if (stmt.is<Gemm>()) return stmt.with(&Gemm::signalled, false);
    const bool is_private = follows_products(stmt) ||
                            (stmt.is<AwaitPhase>() && barriers->contains(root(stmt.as<AwaitPhase>()->barrier.buffer)));
    return is_private ? Stmt() : stmt;
  });
  if (!contains<Team>(launch.body)) launch.body = with_fragments_for_tensors(launch.body);
  return launch;
}

}  // namespace tegula
