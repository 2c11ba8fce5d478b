// Folds together the copies of each element of a partial fragment: by shuffles where they lie in one warp, and through
// shared memory where they do not. Runs after inference, which says where the copies are.
#include <utility>

#include "analysis/ownership.h"
#include "ir/loops.h"
#include "passes/layouts/layouts.h"

namespace tegula {
namespace {

constexpr int64_t kMostUnrolled = 64;

int unroll_if_short(int64_t extent) { return extent <= kMostUnrolled ? For::kUnrollFully : 0; }

Stmt combine_copies(const Combine& node, const SourceLocation& where, const Site& site, int warp_size) {
  const Buffer& partial = node.buffer;
  const Layout& layout = partial->layout.value();
  const bool can_shuffle = site.team.are_whole(warp_size) && layout.first_thread() % warp_size == 0;

  // The layout of the exchange has a new first axis, which counts the copies that shuffles do not reach.
  std::vector<int> lane_masks;
  Digits thread;
  int64_t copies = 1;
  int64_t weight = 1;
  for (Digit digit : layout.thread_digits()) {
    if (digit.axis == Digit::kReplica) {
      for (; can_shuffle && is_power_of_two(weight) && weight < warp_size && digit.extent % 2 == 0; weight *= 2) {
        lane_masks.push_back(static_cast<int>(weight));
        thread.push_back({2});
        digit.extent /= 2;
      }
      digit.stride = std::exchange(copies, copies * digit.extent);
    }
    ++digit.axis;
    thread.push_back(digit);
    weight *= digit.extent;
  }

  const auto shuffle_slot = [&](const Expr& slot) {
    const Element own{partial, {slot}, true};
    Stmts steps;
    for (const int mask : lane_masks) {
      const Var other("other", partial->type);
      steps.emplace_back(Shuffle{Shuffle::Kind::Xor, other, load(own), mask, warp_size}, where);
      steps.push_back(assign(own, combine(node.combiner, load(own), other), where));
    }
    return block(steps);
  };
  Stmt shuffles = repeat("slot", layout.slots(), shuffle_slot, unroll_if_short(layout.slots()));
  if (copies == 1) return shuffles;

  Shape shape = layout.shape();
  shape.insert(shape.begin(), copies);
  const Digits slot = on_next_axes(layout.slot_digits());
  const Buffer exchange = make_buffer(partial->name + "_exchange", partial->type, Scope::Shared, shape, where);
  const auto publish = [&](const Exprs& at) {
    return assign({exchange, at}, load({partial, {at.begin() + 1, at.end()}}), where);
  };
  const auto collect = [&](const Exprs& at) {
    const auto of_copy = [&](const Expr& copy) {
      Exprs indices = at;
      indices.insert(indices.begin(), copy);
      return load({exchange, indices});
    };
    const auto fold_in = [&](const Expr& copy) {
      return assign({partial, at}, combine(node.combiner, load({partial, at}), of_copy(copy + 1)), where);
    };
    return block(
        {assign({partial, at}, of_copy(0), where), repeat("copy", copies - 1, fold_in, unroll_if_short(copies))});
  };
  return block(
      {shuffles,
       parallel(shape, publish, where).with(&Parallel::layout, Layout(shape, thread, slot, layout.first_thread())),
       parallel(layout.shape(), collect, where).with(&Parallel::layout, layout)});
}

}  // namespace

Launch combine_partials(Launch launch, const Context& context) {
  launch.body = context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    return stmt.is<Combine>() ? combine_copies(*stmt.as<Combine>(), stmt.where(), site, context.target.warp_size)
                              : stmt;
  });
  return launch;
}

}  // namespace tegula
