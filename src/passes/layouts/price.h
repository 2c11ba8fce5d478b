// What an assignment of layouts costs, in cycles of one processor for one block.
#pragma once

#include <unordered_map>

#include "passes/cost/traffic.h"
#include "passes/layouts/reach.h"

namespace tegula::layouts {

struct Price {
  double cycles = 0;
  double least = 0;  ///< What the same work would take with every lane busy, and every access wide and coalesced.
  bool fits = true;  ///< False if some loop can reach a fragment in no way.
  BufferSet moved;   ///< The fragments that go through shared memory.

  void add(const Price& other, double times);
};

/// Remembers each loop's price under each choice of layouts, since a search meets the same ones often.
class Pricer {
 public:
  Pricer(const Launch& launch, const Reach& reach, const Context& context);

  /// For some of the launch's loops and their fragments, all with layouts.
  Price of(const Assignment& assignment);
  /// For one run of a Parallel under this layout, apart from its fragments.
  Price of_work(const Loop& loop, const Layout& layout);

 private:
  /// An access to global or shared memory, in terms of the loop's axes.
  struct Traffic {
    Buffer buffer;
    Expr offset;
    int64_t times = 1;
    bool stores = false;
  };
  struct Known {
    double operations = 0;  ///< Of one iteration.
    std::vector<Traffic> traffic;
    std::vector<std::pair<Layout, Price>> work;
    std::vector<std::pair<std::vector<Layout>, Price>> moves;
  };

  Known& known(const Loop& loop);
  void describe(const Stmt& stmt, const Exprs& axes, int64_t times, Known& known) const;
  Price of_traffic(const Traffic& traffic, const Loop& owner, const Layout& layout) const;
  Price of_moves(const Loop& loop, const FragmentLayouts& layouts);
  double of_combining(const Layout& partial) const;
  double of_registers(const Assignment& assignment) const;
  double warps(const Layout& layout, const Threads& team) const;

  const Reach& reach_;
  const Target& target_;
  Sampler sampler_;
  std::map<Buffer, int64_t, BufferOrder> combines_;  ///< How often each partial fragment is combined.
  std::unordered_map<const void*, Known> known_;
};

}  // namespace tegula::layouts
