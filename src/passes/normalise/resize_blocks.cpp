// Changes the number of a block's threads, which a kernel that does not name them cannot tell. It is doubled where the
// fragments would spill, and halved where half the warps would only repeat the others' work.
#include <algorithm>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/foreign_calls.h"
#include "ir/loops.h"
#include "passes/cost/resources.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// Fragments smaller than this part of the registers are left out of the count.
constexpr int64_t kNegligible = 16;

bool fixes_threads(const Stmt& stmt) {
  return stmt.is<Print>() || (stmt.is<Parallel>() && stmt.as<Parallel>()->layout) ||
         (stmt.is<Copy>() && stmt.as<Copy>()->layout);
}

/// Whether a foreign call stands outside every Parallel, where each thread makes it.
bool calls_in_each_thread(const Stmt& stmt) {
  bool found = stmt.is<Foreign>();
  if (!stmt.is<Parallel>())
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found |= calls_in_each_thread(inner); }});
  return found;
}

bool can_resize(const Launch& launch, const Context& context) {
  const auto has_layout = [](const Buffer& buffer) { return buffer->layout.has_value(); };
  return std::ranges::none_of(buffers_in(launch.body), has_layout) && !any_of(launch.body, fixes_threads) &&
         !calls_block_wide_source(launch, context.program) && !names_threads(launch) &&
         !(calls_in_each_thread(launch.body) && source_names_threads(context.program));
}

/// The most bytes of `fragments` that hold something still needed, just after one of them is written.
int64_t most_live_bytes(const Stmt& body, const BufferSet& fragments) {
  int64_t most = 0;
  const Liveness liveness(body);
  BufferSet written;
  walk(body, [&](const Stmt& stmt) {
    if (!stmt.is<Parallel, Copy, Fill, Gemm>()) return;
    BufferSet writes = effects_of(stmt).writes;
    std::erase_if(writes, [&](const Buffer& one) { return !fragments.contains(one); });
    if (writes.empty()) return;
    written.merge(writes);
    int64_t live = 0;
    std::erase_if(written, [&](const Buffer& one) {
      const bool is_live = liveness.is_live_after(stmt, one);
      live += is_live ? storage_bytes(one) : 0;
      return !is_live && !liveness.is_used_from(stmt, one);
    });
    most = std::max(most, live);
  });
  return most;
}

}  // namespace

Launch add_threads(Launch launch, const Context& context) {
  const Target& target = context.target;
  const auto room = [&](int threads) {
    return int64_t{target.max_registers - RegisterBudget::kConsumerScalars} * kRegisterBytes * threads;
  };
  const auto gains = [&](int threads) {
    return 2 * threads <= target.max_threads && target.registers_on_entry(2 * threads) == target.max_registers;
  };
  // More warps may need more scratch to exchange their results.
  if (!gains(launch.threads) || context.budget.is_short()) return launch;
  BufferSet fragments;
  int64_t total = 0;
  for (const Buffer& buffer : buffers_in(launch.body)) {
    if (buffer->scope != Scope::Fragment || storage_bytes(buffer) < room(launch.threads) / kNegligible) continue;
    fragments.insert(buffer);
    total += storage_bytes(buffer);
  }
  if (total <= room(launch.threads) || !can_resize(launch, context)) return launch;

  const int asked = launch.threads;
  const int64_t live = most_live_bytes(launch.body, fragments);
  while (live > room(launch.threads) && gains(launch.threads)) launch.threads *= 2;
  if (launch.threads != asked) {
    context.report.schedule.push_back(
        {launch.where, "threads", text("{} instead of {}", launch.threads, asked),
         text("each would need {} registers for its fragments", live / kRegisterBytes / asked)});
  }
  return launch;
}

Launch drop_threads(Launch launch, const Context& context) {
  int64_t most = 0;
  walk(launch.body, [&](const Stmt& stmt) {
    if (stmt.is<Gemm>()) most = INT64_MAX;
    if (!stmt.is<Parallel, Copy, Fill>()) return;
    const Stmt loop = stmt.is<Parallel>() ? stmt : as_parallel(stmt);
    most = std::max(most, volume(constant_extents(*loop.as<Parallel>()).value()));
  });
  int threads = launch.threads;
  while (threads / 2 >= most && threads % (2 * context.target.warp_size) == 0) threads /= 2;
  if (most == 0 || threads == launch.threads || !can_resize(launch, context)) return launch;
  context.report.schedule.push_back({launch.where, "threads", text("{} instead of {}", threads, launch.threads),
                                     text("no loop has more than {} iterations", most)});
  launch.threads = threads;
  return launch;
}

}  // namespace tegula
