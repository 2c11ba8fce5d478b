// Trades registers between warpgroups as the user asked. The device's compiler must see which code runs with which
// count, so each range of threads gets a branch of its own round the longest stretch that the ranges run apart. If the
// launch goes on after that, they trade back. Runs when no more barriers will be added.
//
//   a; team(0, 128) { b }; team(128, 32) { c }   =>   a; team(0, 128, 240) { b }; team(128, 128, 24) { team(128, 32) {
//   c } }
#include <algorithm>
#include <span>

#include "ir/traits.h"
#include "ir/visit.h"
#include "passes/cost/resources.h"
#include "passes/synchronise/synchronise.h"

namespace tegula {
namespace {

using Trades = std::vector<Launch::Trade>;

/// The registers of each group after the trades; empty if those give one group two counts.
std::vector<int> registers_of_groups(const Launch& launch, int group, int entry) {
  std::vector<int> counts(launch.threads / group);
  for (const Launch::Trade& trade : launch.trades) {
    for (int index = trade.first / group; index < (trade.first + trade.count) / group; ++index) {
      if (counts[index] != 0 && counts[index] != trade.registers) return {};
      counts[index] = trade.registers;
    }
  }
  std::ranges::replace(counts, 0, entry);
  return counts;
}

/// Why the device cannot make the trades; empty if it can.
std::string trade_obstacle(const Launch& launch, int group, int entry) {
  for (const auto& [first, count, registers] : launch.trades) {
    if (!Threads{first, count}.are_whole(group) || launch.threads % group != 0)
      return text("only whole groups of {} threads can", group);
    if (registers % RegisterBudget::kStep != 0 || registers < RegisterBudget::kFewest || registers > 256)
      return text("{} is not a multiple of {} from {} to 256", registers, RegisterBudget::kStep,
                  RegisterBudget::kFewest);
  }
  const std::vector<int> counts = registers_of_groups(launch, group, entry);
  if (counts.empty()) return "some threads ask for two counts";
  if (std::ranges::max(counts) <= entry) return text("each thread has {} from the start", entry);
  int64_t total = 0;
  for (const int count : counts) total += count;
  return total > entry * std::ssize(counts) ? text("the threads have only {} each to share out", entry) : "";
}

/// Whether no tile operation or barrier in `stmt` spans two of the ranges.
bool runs_apart(const Stmt& stmt, const Trades& ranges) {
  if (const auto* team = stmt.as<Team>()) {
    const auto holds_team = [&](const Launch::Trade& range) {
      return Threads{range.first, range.count}.contains({team->first, team->count});
    };
    if (std::ranges::any_of(ranges, holds_team)) return true;
  } else if (traits_of(stmt).collective) {
    return false;
  }
  bool apart = true;
  visit_fields(stmt, {.stmt = [&](const Stmt& inner) { apart = apart && runs_apart(inner, ranges); }});
  return apart;
}

/// What the threads of `range` run of `stmt`.
Stmt share_of(const Stmt& stmt, const Threads& range) {
  const auto* team = stmt.as<Team>();
  if (!team) return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return share_of(inner, range); }});
  const int first = std::max(team->first, range.first);
  const Threads common{first, std::min(team->first + team->count, range.first + range.count) - first};
  const Stmt body = common.count > 0 ? share_of(team->body, common) : Stmt();
  return !body || common == range ? body : Stmt(Team{common.first, common.count, body}, stmt.where());
}

/// The stretch with the most statements among those that the ranges run apart, and that define nothing for later ones.
std::span<const Stmt> longest_apart(const Stmts& sequence, const Trades& ranges) {
  const auto is_apart = [&](const Stmt& stmt) { return runs_apart(stmt, ranges); };
  const auto tail = std::find_if_not(sequence.rbegin(), sequence.rend(), is_apart).base();
  std::span<const Stmt> best;
  int64_t most = 0;
  int64_t size = 0;
  auto start = sequence.begin();
  for (auto next = start; next != sequence.end(); ++next) {
    const bool defines = !next->is<Team, If, For, While>();
    if (!is_apart(*next) || (defines && (next < tail || next == start))) {
      start = next + 1;
      size = 0;
      continue;
    }
    walk(*next, [&](const Stmt&) { ++size; });
    if (size > most) best = {start, next + 1};
    most = std::max(most, size);
  }
  return best;
}

}  // namespace

Launch follow_trades(Launch launch, const Context& context) {
  const Target& target = context.target;
  const int group = target.register_group;
  if (launch.trades.empty() || group == 0 || RegisterBudget::of(launch, target)) return launch;
  const auto skip = [&](const std::string& reason) {
    context.report.schedule.push_back({launch.where, "registers", "not traded", reason});
    return launch;
  };
  const int entry = target.registers_on_entry(launch.threads) / RegisterBudget::kStep * RegisterBudget::kStep;
  if (const std::string obstacle = trade_obstacle(launch, group, entry); !obstacle.empty()) return skip(obstacle);

  Trades ranges;
  for (const int registers : registers_of_groups(launch, group, entry)) {
    if (ranges.empty() || ranges.back().registers != registers)
      ranges.push_back({ranges.empty() ? 0 : ranges.back().first + ranges.back().count, 0, registers});
    ranges.back().count += group;
  }
  const Stmts sequence = statements_of(launch.body);
  const std::span<const Stmt> apart = longest_apart(sequence, ranges);
  if (apart.empty()) return skip("the groups never run apart");
  const auto start = sequence.begin() + (apart.data() - sequence.data());
  const auto end = start + std::ssize(apart);

  Stmts body(sequence.begin(), start);
  std::vector<std::string> counts;
  for (const auto& [first, count, registers] : ranges) {
    const Stmt back(Team{first, count, {}, entry}, launch.where);
    const Stmt share = duplicate(share_of(block({start, end}), {first, count}));
    body.emplace_back(Team{first, count, block({share, end == sequence.end() ? Stmt() : back}), registers},
                      launch.where);
    counts.push_back(text("{} for threads {} to {}", registers, first, first + count - 1));
  }
  body.insert(body.end(), end, sequence.end());
  launch.body = block(body);
  context.report.schedule.push_back({launch.where, "registers", join(counts), "as the program asks"});
  return launch;
}

}  // namespace tegula
