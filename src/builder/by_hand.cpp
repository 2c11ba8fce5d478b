#include "builder/by_hand.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// An id that is not a constant becomes a branch with a side for each value, and devices have no more barriers.
constexpr int64_t kMostKeys = 16;

bool only_fills_shared_memory(const Stmt& stmt) {
  const Effects effects = effects_of(stmt);
  const auto is_shared = [](const Buffer& buffer) { return buffer->scope == Scope::Shared; };
  const auto is_global = [](const Buffer& buffer) { return buffer->scope == Scope::Global; };
  const auto is_read = [&](const Buffer& buffer) { return effects.reads.contains(buffer); };
  return std::ranges::any_of(effects.reads, is_global) && std::ranges::all_of(effects.writes, is_shared) &&
         std::ranges::none_of(effects.writes, is_read);
}

Stmt as_asynchronous(const Stmt& stmt) {
  const bool is_vector = stmt.is<For>() && stmt.as<For>()->kind == For::Kind::Vectorized;
  if ((!is_vector && !stmt.is<Copy, Parallel>()) || !only_fills_shared_memory(stmt)) return stmt;
  if (is_vector) return stmt.with(&For::asynchronous, true);
  return (stmt.is<Copy>() ? as_parallel(stmt) : stmt).with(&Parallel::asynchronous, true);
}

void require_load(const Builder& builder, const Operand& from, const Operand& to, std::string_view operation) {
  if (from.buffer->scope == Scope::Global && to.buffer->scope == Scope::Shared) return;
  throw Error(builder.where, "{} moves from global to shared memory, not from `{}` to `{}`", operation, from.name(),
              to.name())
      .hint("use T.copy");
}

/// The first of `count` consecutive elements, in a view whose last axis holds them all.
Element start_of_run(Builder& builder, const Operand& operand, int count) {
  const Buffer& buffer = operand.buffer;
  const bool may_leave_row = buffer->shape.size() > 1 && buffer->shape.back().constant().value_or(count) % count != 0;
  if (!may_leave_row || !buffer->strides.empty()) return element_in_run(builder, operand, 0, count);
  Expr offset = 0;
  for (size_t axis = 0; axis < operand.starts.size(); ++axis)
    offset = offset * buffer->shape[axis] + operand.starts[axis];
  return {flat_view(buffer, buffer->type, element_count(buffer)), {offset}};
}

/// Every value that `key` can have here.
std::set<int64_t> values_of_key(Builder& builder, const Expr& key) {
  const std::vector<int>& threads = builder.top().threads;
  const Column column{builder.launch("a named barrier").thread, {threads.begin(), threads.end()}};
  std::set<int64_t> keys;
  if (const auto values = evaluate(key, {column}, threads.size())) {
    keys.insert(values->begin(), values->end());
  } else {
    // An id that nothing bounds is one of the device's own.
    const auto [least, most] = builder.facts().bounds(key);
    const bool is_bounded = least >= 0 && most - least < kMostKeys;
    for (int64_t value = is_bounded ? least : 0; value <= (is_bounded ? most : kMostKeys - 1); ++value)
      keys.insert(value);
  }
  if (std::ssize(keys) > kMostKeys || *keys.begin() < 0 || *keys.rbegin() > INT32_MAX) {
    throw Error(builder.where, "the barrier id `{}` must take at most {} values, none of them negative", to_string(key),
                kMostKeys);
  }
  return keys;
}

}  // namespace

void open_asynchronous(Builder& builder) {
  builder.launch("an asynchronous copy");
  const auto wrap = [](const Frame& finished) { return rewrite(block(finished.body), as_asynchronous); };
  builder.open(Frame::Kind::Branch, wrap).condition = boolean(true);
}

void start_copy(Builder& builder, const Operand& from, const Operand& to, const CopyOptions& options) {
  require_load(builder, from, to, "T.async_copy");
  open_asynchronous(builder);
  copy(builder, from, to, options);
  builder.close();
  if (!from.is_point() || !to.is_point()) commit_queue(builder, Queue::Loads);
}

void start_run(Builder& builder, const Operand& from, const Operand& to, int count, const Expr& valid) {
  builder.launch("T.ptx_cp_async");
  require_load(builder, from, to, "T.ptx_cp_async");
  const DType type = declared_type(to.buffer);
  if (from.buffer->type != type) {
    throw Error(builder.where, "T.ptx_cp_async cannot convert, but `{}` is {} and `{}` is {}", from.name(),
                name_of(from.buffer->type), to.name(), name_of(type));
  }
  const Expr wanted = builder.snapshot("valid", truth(valid));
  const Var member("member");
  const auto member_of = [&](const Operand& run) {
    Element element = start_of_run(builder, pinned(builder, run), count);
    element.indices.back() = element.indices.back() + cast(element.indices.back()->type, member);
    return element;
  };
  const Expr value = read(member_of(from), builder.where);
  const Stmt move = write(builder, member_of(to), select(wanted, value, number(0, value->type)));
  builder.emit(
      {For{.variable = member, .extent = count, .body = move, .kind = For::Kind::Vectorized, .asynchronous = true},
       builder.where});
}

void commit_queue(Builder& builder, Queue queue) {
  builder.require_team("a commit");
  builder.emit({Commit{queue}, builder.where});
}

void start_expected_load(Builder& builder, const Operand& from, const Operand& to, const Operand& barrier,
                         Eviction eviction, bool swizzled) {
  require_load(builder, from, to, "T.tma_load");
  const auto notes = builder.notes.changed.find(root(to.buffer));
  if (swizzled != (notes != builder.notes.changed.end() && notes->second.order)) {
    throw UnsupportedError(builder.where, "the descriptor and the layout of `{}` disagree on whether it is swizzled",
                           to.name())
        .hint("use T.tma_copy, or give the tile make_swizzled_layout with T.annotate_layout");
  }
  if (builder.top().threads.size() > 1) {
    throw Error(builder.where, "one thread starts a T.tma_load, but {} run here", builder.top().threads.size())
        .hint("test the thread index, or use T.tma_copy");
  }
  const auto wrap = [](const Frame& finished) {
    return rewrite_each<BulkCopy>(block(finished.body), [](const BulkCopy&, const Stmt& stmt) {
      return stmt.with(&BulkCopy::is_expected, true);
    });
  };
  builder.open(Frame::Kind::Branch, wrap).condition = boolean(true);
  start_bulk_copy(builder, from, to, barrier, eviction);
  builder.close();
}

void expect_bytes(Builder& builder, const Operand& barrier, int64_t bytes, bool counts) {
  constexpr int64_t kMostBytes = (1 << 20) - 1;
  builder.require_team("T.mbarrier_expect_tx");
  if (bytes < 0 || bytes > kMostBytes)
    throw Error(builder.where, "the barrier `{}` can expect 0 to {} bytes, not {}", barrier.name(), kMostBytes, bytes);
  const Element element = barrier_at(builder, barrier, "T.mbarrier_expect_tx");
  if (counts || bytes > 0) builder.emit({Arrive{element, bytes, counts}, builder.where});
}

void arrive_after_loads(Builder& builder, const Operand& barrier) {
  builder.require_team("T.cp_async_barrier_noinc");
  const Element element = barrier_at(builder, barrier, "T.cp_async_barrier_noinc");
  builder.emit({Arrive{.barrier = element, .after_loads = true}, builder.where});
}

void meet_by_name(Builder& builder, const Expr& key, int threads, bool waits) {
  builder.require_team("a named barrier");
  const Expr id = builder.snapshot("id", as_index(key, "a barrier's id", builder.where));
  const std::vector<int>& present = builder.top().threads;
  if (!builder.top().reachable || (waits && threads == std::ssize(present) && if_agreed(builder, id)))
    return waits ? synchronize(builder, Barrier::Span::Team, threads) : void();
  const int all = builder.launch("a named barrier").threads;
  if (threads < kLanes || threads > all || threads % kLanes != 0) {
    throw Error(builder.where, "a named barrier counts whole warps of the block's {} threads, not {} threads", all,
                threads);
  }
  for (size_t first = 0; first < present.size(); first += kLanes) {
    const size_t last = first + kLanes - 1;
    if (present[first] % kLanes == 0 && last < present.size() && present[last] - present[first] == kLanes - 1) continue;
    throw Error(builder.where, "whole warps must reach a named barrier, but only part of warp {} runs here",
                present[first] / kLanes);
  }
  Stmt choice;
  for (const int64_t value : values_of_key(builder, id)) {
    const Barrier barrier{
        .threads = threads, .waits = waits, .owner = Barrier::Owner::User, .key = static_cast<int>(value)};
    const Stmt side(barrier, builder.where);
    choice = choice ? Stmt(If{equal(id, value), side, choice}, builder.where) : side;
  }
  builder.emit(choice);
}

void ask_for_registers(Builder& builder, int registers) {
  if (!builder.in_launch() || !builder.top().reachable) return;
  std::vector<Launch::Trade>& trades = builder.launch("T.set_max_nreg").trades;
  const size_t earlier = trades.size();
  for (const int thread : builder.top().threads) {
    if (trades.size() == earlier || trades.back().first + trades.back().count != thread)
      trades.push_back({thread, 0, registers});
    ++trades.back().count;
  }
}

}  // namespace tegula::builder
