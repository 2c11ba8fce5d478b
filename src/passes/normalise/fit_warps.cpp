// Gives the language its warps of 32 threads on a device whose own are narrower. The first
// of them does a warp's matrix operations, and shuffles that reach further go through shared memory, between barriers
// of the whole team. It runs early, while every warp-wide statement is for 32 lanes.
#include "analysis/shuffles.h"
#include "ir/loops.h"
#include "ir/visit.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

class Fitter {
 public:
  Fitter(const Launch& launch, const Target& target) : launch_(launch), target_(target) {}

  Stmt fit(const Stmt& stmt, bool in_parallel) const {
    const SourceLocation& where = stmt.where();
    if (stmt.is<MatrixFill, MatrixLoad, MatrixStore, MatrixMultiply>())
      return when(launch_.thread % kLanes < target_.warp_size, stmt);
    const auto* shuffle = stmt.as<Shuffle>();
    const bool spans_warp = shuffle ? shuffle->width > target_.warp_size || shuffle->kind == Shuffle::Kind::Ballot
                                    : stmt.is<Barrier>() && stmt.as<Barrier>()->span == Barrier::Span::Warp;
    if (spans_warp) {
      if (in_parallel) {
        throw UnsupportedError(
            where, "a warp-wide operation in T.Parallel needs subgroups of {} threads, but this device's have {}",
            kLanes, target_.warp_size)
            .hint("move it out of the loop");
      }
      return shuffle ? through_memory(*shuffle, where) : Stmt(Barrier{}, where);
    }
    return map_fields(stmt,
                      {.stmt = [&](const Stmt& inner) { return fit(inner, in_parallel || stmt.is<Parallel>()); }});
  }

 private:
  Stmt through_memory(const Shuffle& shuffle, const SourceLocation& where) const {
    const Buffer values =
        changed(make_buffer("shuffled", shuffle.value->type, Scope::Shared, {round_up(launch_.threads, kLanes)}, where),
                [](BufferNode& node) { node.self_ordered = true; });
    const Expr& thread = launch_.thread;
    Expr result = integer(0, DType::UInt32);
    if (shuffle.kind != Shuffle::Kind::Ballot) result = load({values, {source_of(shuffle, thread)}});
    for (int lane = 0; shuffle.kind == Shuffle::Kind::Ballot && lane < kLanes; ++lane) {
      const Expr voter = thread / kLanes * kLanes + lane;
      const Expr given = load({values, {voter}});
      const Expr holds = is_match(shuffle) ? equal(given, load({values, {thread}})) : given;
      const Expr vote = cast(DType::UInt32, both(voter < launch_.threads, holds));
      result = binary(Op::BitOr, result, binary(Op::ShiftLeft, vote, lane));
    }
    const Stmt meet(Barrier{}, where);
    return block({assign({values, {thread}}, shuffle.value, where), meet, {Let{shuffle.result, result}, where}, meet});
  }

  const Launch& launch_;
  const Target& target_;
};

}  // namespace

Launch fit_warps(Launch launch, const Context& context) {
  if (context.target.warp_size < kLanes) launch.body = Fitter(launch, context.target).fit(launch.body, false);
  return launch;
}

}  // namespace tegula
