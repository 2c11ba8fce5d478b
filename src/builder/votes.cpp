#include "builder/votes.h"

#include <bit>

#include "builder/scalars.h"
#include "builder/threads.h"
#include "ir/loops.h"

namespace tegula::builder {
namespace {

Expr lanes_of(const Expr& mask, const SourceLocation& where) {
  return cast(DType::UInt32, as_index(mask, "a mask of lanes", where));
}

Expr poll(Builder& builder, const Expr& condition, bool partial) {
  builder.launch("a warp operation");
  const Var result("shuffled", DType::UInt32);
  builder.emit({Shuffle{Shuffle::Kind::Ballot, result, truth(condition), 0, kLanes, partial}, builder.where});
  return result;
}

Expr bits_in(Builder& builder, const Expr& value) {
  builder.launch("a warp operation");
  const DType type = dtype_named(text("uint{}", bits_of(value->type))).value();
  return builder.let("bits", is_float(value->type) ? reinterpret(type, value) : cast(type, value));
}

}  // namespace

bool is_partial(const Expr& mask, const SourceLocation& where) { return !lanes_of(mask, where).is(UINT32_MAX); }

Expr ballot(Builder& builder, const Expr& condition, const Expr& mask) {
  if (!is_partial(mask, builder.where)) return poll(builder, condition, false);
  const Expr lanes = builder.snapshot("mask", lanes_of(mask, builder.where));
  return binary(Op::BitAnd, poll(builder, condition, true), lanes);
}

Expr active_lanes(Builder& builder) { return poll(builder, boolean(true), true); }

Expr matching_lanes(Builder& builder, const Expr& value, const Expr& mask) {
  const Expr bits = bits_in(builder, value);
  const bool partial = is_partial(mask, builder.where);
  const bool lacks_lanes = partial || builder.launch("a warp operation").threads % kLanes != 0;
  Expr lanes = lacks_lanes ? ballot(builder, boolean(true), mask) : integer(-1, DType::UInt32);
  for (int shift = 0; shift < bits_of(bits->type); shift += bits_of(DType::UInt32)) {
    const Var matching("matching", DType::UInt32);
    const Expr word = cast(DType::UInt32, binary(Op::ShiftRight, bits, shift));
    builder.emit({Shuffle{Shuffle::Kind::Ballot, matching, word, 0, kLanes, partial}, builder.where});
    lanes = binary(Op::BitAnd, lanes, matching);
  }
  return lanes;
}

Expr lanes_if_equal(Builder& builder, const Expr& value, const Expr& mask) {
  const Expr bits = bits_in(builder, value);
  const Expr lanes = builder.snapshot("mask", lanes_of(mask, builder.where));
  const Expr lowest = cast(DType::Int32, call(Function::PopCount, {lanes ^ (lanes - 1)})) - 1;
  const Expr first =
      shuffle(builder, Shuffle::Kind::Index, bits, lanes.is(UINT32_MAX) ? Expr(0) : lowest, kLanes, lanes);
  return select(truth(ballot(builder, negation(equal(bits, first)), lanes)), integer(0, DType::UInt32), lanes);
}

void synchronize_lanes(Builder& builder, const Expr& mask) {
  // The vote brings the other lanes to the barrier.
  if (is_partial(mask, builder.where)) active_lanes(builder);
  builder.require_team("a barrier");
  builder.emit({Barrier{Barrier::Span::Warp}, builder.where});
}

Expr count_threads(Builder& builder, const Expr& condition) {
  builder.require_team("a barrier");
  const SourceLocation& where = builder.where;
  const Launch& launch = builder.launch("a barrier");
  std::map<int, uint32_t> warps;
  for (const int thread : builder.top().threads) warps[thread / kLanes] |= 1U << thread % kLanes;
  for (const auto& [warp, lanes] : warps) {
    if (std::popcount(lanes) == std::min(kLanes, launch.threads - warp * kLanes)) continue;
    throw UnsupportedError(where, "a barrier that counts needs whole warps, but only some lanes of warp {} run here",
                           warp)
        .hint("use T.ballot_sync with a mask");
  }
  const Buffer counts = allocate(builder, "counts", DType::Int32, Scope::Shared, {ceil_divide(launch.threads, kLanes)});
  const Expr own = call(Function::PopCount, {poll(builder, condition, false)});
  builder.emit(block({when(equal(launch.thread % kLanes, 0), assign({counts, {launch.thread / kLanes}}, own, where)),
                      {Barrier{}, where}}));
  Expr total = 0;
  for (const auto& entry : warps) total = total + load({counts, {entry.first}});
  return builder.let("count", total);
}

}  // namespace tegula::builder
