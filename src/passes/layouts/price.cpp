#include "passes/layouts/price.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "passes/cost/effort.h"
#include "passes/cost/resources.h"
#include "passes/cost/trips.h"

namespace tegula::layouts {
namespace {

/// The value of `offset` for each of some slots of the threads of the first warp. Row by row, a row for each slot.
struct Samples {
  std::vector<std::vector<int64_t>> rows;

  Samples(const Expr& offset, const Parallel& loop, const Layout& layout, int lanes, int64_t slots) {
    std::vector<Column> columns;
    for (const Var& axis : loop.axes) columns.push_back({axis, {}});
    std::vector<size_t> ends;
    for (int64_t slot = 0; slot < slots; ++slot) {
      for (int lane = 0; lane < lanes; ++lane) {
        int64_t iteration = layout.table()[lane * layout.slots() + slot];
        for (size_t axis = columns.size(); iteration != kHole && axis-- > 0; iteration /= layout.shape()[axis])
          columns[axis].values.push_back(iteration % layout.shape()[axis]);
      }
      ends.push_back(columns.front().values.size());
    }
    const auto values = evaluate(offset, columns, ends.back());
    for (size_t slot = 0; values && slot < ends.size(); ++slot)
      rows.emplace_back(values->begin() + (slot == 0 ? 0 : ends[slot - 1]), values->begin() + ends[slot]);
  }

  /// How many consecutive elements one instruction moves, if it serves the first `slots`; 0 if none can.
  int64_t vector_of(int64_t slots) const {
    if (rows[slots - 1].size() != rows[0].size()) return 0;
    const int64_t elements = rows[slots - 1][0] - rows[0][0] + 1;
    if (elements < 1 || elements > slots || !is_power_of_two(elements)) return 0;
    for (size_t lane = 0; lane < rows[0].size(); ++lane) {
      if (rows[0][lane] % elements != 0) return 0;
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (lane >= rows[slot].size() || rows[slot][lane] != rows[0][lane] + slot * elements / slots) return 0;
      }
    }
    return elements;
  }
};

}  // namespace

void Price::add(const Price& other, double times) {
  cycles += other.cycles * times;
  least += other.least * times;
  fits = fits && other.fits;
  moved.insert(other.moved.begin(), other.moved.end());
}

Pricer::Pricer(const Launch& launch, const Reach& reach, const Context& context)
    : reach_(reach), target_(context.target), sampler_(launch, context) {
  const std::function<void(const Stmt&, Stmts)> visit = [&](const Stmt& stmt, Stmts loops) {
    if (const auto* combine = stmt.as<Combine>()) combines_[combine->buffer] += trips(loops);
    if (stmt.is<For, While>()) loops.push_back(stmt);
    if (!stmt.is<Parallel>()) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner, loops); }});
  };
  visit(launch.body, {});
}

/// Idle warps are not quite free: they hold their registers, and a block waits for its slowest warp.
double Pricer::warps(const Layout& layout, const Threads& team) const {
  constexpr int64_t kSchedulers = 4;
  const int64_t working = ceil_divide(layout.threads(), target_.warp_size);
  const int64_t all = std::max(working, ceil_divide(team.count, target_.warp_size));
  return std::max(static_cast<double>(working + all) / 2, static_cast<double>(std::min(all, kSchedulers)));
}

void Pricer::describe(const Stmt& stmt, const Exprs& axes, int64_t times, Known& known) const {
  constexpr int64_t kMostTimes = 1 << 20;
  for (const Access& access : own_accesses(stmt)) {
    if (access.starts.empty() || (access.buffer->scope != Scope::Global && access.buffer->scope != Scope::Shared))
      continue;
    const Traffic traffic{access.buffer, sampler_.typical_offset({access.buffer, access.starts}, axes), times,
                          access.kind != Access::Kind::Read};
    const auto repeats = [&](const Traffic& other) {
      return other.buffer == traffic.buffer && other.stores == traffic.stores && same(other.offset, traffic.offset);
    };
    constexpr size_t kMostAccesses = 32;
    if (known.traffic.size() < kMostAccesses && std::ranges::none_of(known.traffic, repeats))
      known.traffic.push_back(traffic);
  }
  known.operations += static_cast<double>(times) * operations_of(stmt);
  if (stmt.is<For, While>()) times = std::min(times * std::min(trips(stmt), kMostTimes), kMostTimes);
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { describe(inner, axes, times, known); }});
}

Pricer::Known& Pricer::known(const Loop& loop) {
  const auto [entry, is_new] = known_.try_emplace(loop.stmt.id());
  if (const auto* parallel = loop.stmt.as<Parallel>(); parallel && is_new)
    describe(parallel->body, {parallel->axes.begin(), parallel->axes.end()}, 1, entry->second);
  return entry->second;
}

Price Pricer::of_traffic(const Traffic& traffic, const Loop& owner, const Layout& layout) const {
  const Parallel& loop = *owner.stmt.as<Parallel>();
  constexpr int64_t kMostSlots = 32;
  const int64_t size = bytes_of(traffic.buffer->type);
  const bool is_global = traffic.buffer->scope == Scope::Global;
  const Samples samples(traffic.offset, loop, layout, std::min(layout.threads(), target_.warp_size),
                        std::min(layout.slots(), kMostSlots));
  if (samples.rows.empty() || samples.rows[0].empty()) return {};

  const bool has_run = layout.has_digits() && !layout.slot_digits().empty() && layout.slot_digits()[0].stride == 1;
  const int64_t run = has_run && target_.has(CopyInstruction::Vector) ? layout.slot_digits()[0].extent : 1;
  const int64_t widest = root(traffic.buffer)->at_address ? kVectorBytes : base_alignment(traffic.buffer);
  int64_t served = std::gcd(run, std::max<int64_t>(kVectorBytes / size, 1));
  while (served > 1 && (samples.vector_of(served) == 0 || samples.vector_of(served) * size > widest)) served /= 2;
  const int64_t bytes = std::max<int64_t>(samples.vector_of(served), 1) * size;

  // A load that a thread has made already costs nothing more.
  std::set<int64_t> distinct;
  for (size_t slot = 0; slot < samples.rows.size(); slot += served) {
    if (!samples.rows[slot].empty()) distinct.insert(samples.rows[slot][0]);
  }
  const double instructions = static_cast<double>(layout.slots() * std::ssize(distinct)) /
                              static_cast<double>(samples.rows.size()) * warps(layout, owner.team);
  std::vector<int64_t> addresses = samples.rows[0];
  for (int64_t& address : addresses) address *= size;
  const double sector = static_cast<double>(kSectorBytes) / static_cast<double>(target_.rates.loaded_bytes_per_cycle);
  constexpr double kGlobalInstruction = 2;
  double each = 0.25 + static_cast<double>(bank_passes(addresses, bytes));
  if (is_global && traffic.stores) {
    each = kGlobalInstruction + sector * static_cast<double>(sectors_touched(addresses, bytes));
  } else if (is_global) {
    // A sector that another slot has loaded comes from the nearest cache, which serves a line at a time.
    std::vector<int64_t> all;
    for (const std::vector<int64_t>& row : samples.rows) {
      for (const int64_t offset : row) all.push_back(offset * size);
    }
    const double fetched =
        sector * static_cast<double>(sectors_touched(all, size)) / static_cast<double>(distinct.size());
    each = kGlobalInstruction + std::max(fetched, static_cast<double>(lines_touched(addresses, bytes)));
  }
  // A copy that is too narrow to be asynchronous makes its threads wait for the data.
  const bool waits = loop.asynchronous && is_global && bytes < kRegisterBytes;
  if (waits) each *= 2;
  const double line = is_global ? kGlobalInstruction / 4 + 4 * sector : 1;
  const double lines = static_cast<double>(volume(layout.shape()) * size) / Placement::kLineBytes;
  return {.cycles = instructions * each + (waits ? static_cast<double>(target_.rates.memory_cycles) / 2 : 0),
          .least = std::min(instructions * each, lines * line)};
}

Price Pricer::of_work(const Loop& loop, const Layout& layout) {
  Known& facts = known(loop);
  for (const auto& [tried, price] : facts.work) {
    if (tried == layout) return price;
  }
  const double lane_cycles = facts.operations / static_cast<double>(target_.rates.operations_per_cycle);
  Price price{
      .cycles = lane_cycles * static_cast<double>(layout.slots() * target_.warp_size) * warps(layout, loop.team),
      .least = lane_cycles * static_cast<double>(volume(loop.shape))};
  for (const Traffic& traffic : facts.traffic)
    price.add(of_traffic(traffic, loop, layout), static_cast<double>(traffic.times));
  return facts.work.emplace_back(layout, price).second;
}

Price Pricer::of_moves(const Loop& loop, const FragmentLayouts& layouts) {
  std::vector<Layout> key{loop.layout.value()};
  for (const FragmentUse& use : loop.uses) key.push_back(layouts.at(use.fragment()));
  Known& facts = known(loop);
  for (const auto& [tried, price] : facts.moves) {
    if (tried == key) return price;
  }
  Price price{.moved = reach_.out_of_reach(loop, layouts)};
  const auto barrier = static_cast<double>(target_.rates.barrier_cycles);
  for (const Buffer& fragment : price.moved) {
    const Layout& held = layouts.at(fragment);
    double transfers = 1;
    for (const FragmentUse& use : loop.uses) {
      if (use.fragment() != fragment) continue;
      price.fits = price.fits && !reach_.misfits(loop, use, layouts);
      auto accesses = static_cast<double>(key[0].slots());
      for (const Counter& counter : use.access.counters) accesses *= static_cast<double>(counter.extent);
      price.cycles += accesses * warps(key[0], loop.team);
      if (use.kind != FragmentUse::Kind::Read) transfers = 2;
    }
    price.cycles += transfers * (static_cast<double>(held.slots()) * warps(held, loop.team) + 2 * barrier);
  }
  // A layout with no digits is a table that each thread must look its elements up in.
  if (!key[0].has_digits()) price.cycles += 2 * static_cast<double>(key[0].slots()) * warps(key[0], loop.team);
  return facts.moves.emplace_back(std::move(key), price).second;
}

double Pricer::of_combining(const Layout& partial) const {
  int64_t copies = 1;
  int64_t in_warp = 1;
  int64_t weight = 1;
  for (const Digit& digit : partial.thread_digits()) {
    if (digit.axis == Digit::kReplica) {
      copies *= digit.extent;
      if (is_power_of_two(weight) && weight < target_.warp_size)
        in_warp *= std::gcd(digit.extent, target_.warp_size / weight);
    }
    weight *= digit.extent;
  }
  const double each = static_cast<double>(partial.slots()) * warps(partial, threads_of(partial));
  const double shuffles = 1.25 * each * std::log2(static_cast<double>(in_warp));
  if (copies == in_warp) return shuffles;
  const int64_t across = copies / in_warp;
  return shuffles + each * static_cast<double>(1 + across) + 2 * static_cast<double>(target_.rates.barrier_cycles);
}

double Pricer::of_registers(const Assignment& assignment) const {
  // A fragment counts as live from the first loop that uses it to the last.
  std::map<Buffer, std::pair<size_t, size_t>, BufferOrder> lives;
  for (size_t index = 0; index < assignment.loops.size(); ++index) {
    for (const FragmentUse& use : assignment.loops[index].uses)
      lives.try_emplace(use.fragment(), index, index).first->second.second = index;
  }
  std::vector<int64_t> changes(assignment.loops.size() + 1);
  for (const auto& [fragment, life] : lives) {
    const int64_t bytes = assignment.fragments.at(fragment).slots() * bytes_of(fragment->type);
    changes[life.first] += bytes;
    changes[life.second + 1] -= bytes;
  }
  constexpr double kSpillCycles = 4;
  double cycles = 0;
  int64_t bytes = 0;
  for (size_t index = 0; index < assignment.loops.size(); ++index) {
    const Loop& loop = assignment.loops[index];
    bytes += changes[index];
    const int64_t registers = bytes / kRegisterBytes + RegisterBudget::kConsumerScalars;
    const int64_t spilled = std::max<int64_t>(registers - target_.registers_on_entry(loop.team.count), 0);
    cycles += kSpillCycles * static_cast<double>(spilled * loop.trips) * warps(loop.layout.value(), loop.team);
  }
  return cycles;
}

Price Pricer::of(const Assignment& assignment) {
  Price price;
  for (const Loop& loop : assignment.loops) {
    if (loop.is_parallel()) price.add(of_work(loop, loop.layout.value()), static_cast<double>(loop.trips));
    if (!loop.uses.empty()) price.add(of_moves(loop, assignment.fragments), static_cast<double>(loop.trips));
  }
  for (const auto& [fragment, layout] : assignment.fragments) {
    const auto combined = combines_.find(fragment);
    if (combined != combines_.end()) price.cycles += static_cast<double>(combined->second) * of_combining(layout);
  }
  price.cycles += of_registers(assignment);
  return price;
}

}  // namespace tegula::layouts
