// Unrolls a long serial loop that does little but load, so that the loads of many rounds are in flight together. Left
// to itself, the device's compiler unrolls it two to four times, and the thread then mostly waits for memory.
// A test around all of a loop's work would keep the rounds apart, so it moves outside first.
#include <algorithm>

#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

/// The bytes that a thread should have in flight, and those that it may where a small grid leaves registers unused.
constexpr int64_t kBytesInFlight = 160;
constexpr int64_t kBytesInSmallGrid = 640;
constexpr int64_t kMostStatements = 1024;
constexpr int64_t kLeastFactor = 4;
/// The device's compiler writes out a loop by itself if it has no more rounds than this, and is short.
constexpr int64_t kFewRounds = 32;
constexpr int64_t kFewStatements = 256;

struct Round {
  int64_t statements = 0;
  int64_t bytes = 0;
  bool is_plain = true;

  void add(const Stmt& stmt, int64_t times, const Dependence& counter) {
    if (const auto* loop = stmt.as<For>()) {
      is_plain = is_plain && loop->unroll == For::kUnrollFully;
      times = std::min(times * loop->extent.constant().value_or(1), kMostStatements);
    }
    const auto* move = stmt.as<Move>();
    is_plain = is_plain && (stmt.is<Block, For, If, Let, Allocate, Store>() ||
                            (move && move->instruction == CopyInstruction::Vector) ||
                            (stmt.is<Foreign>() && !stmt.as<Foreign>()->reaches_out()));
    statements += stmt.is<Let, Store, Move>() ? times : 0;
    const auto count = [&](const Element& from, int64_t elements) {
      if (from.buffer->scope == Scope::Global && counter.of(from.indices[0]))
        bytes += times * std::max<int64_t>(elements * bytes_of(from.buffer->type), kRegisterBytes);
    };
    if (move) count(move->from, move->count);
    visit_fields(
        stmt,
        {.stmt = [&](const Stmt& inner) { add(inner, times, counter); },
         .expr = [&](const Expr& expr) { walk_loads(expr, [&](const Expr& node) { count(element_of(node), 1); }); }});
  }
};

/// Whole chunks of rounds, each written out, and then the rest of the loop.
Stmt in_chunks(const For& loop, const Stmt& stmt, int64_t size) {
  const auto part = [&](const Expr& first, const Expr& extent, int unroll) {
    const Stmt body = substitute(loop.body, {{loop.variable, first + loop.variable}});
    return duplicate(stmt.with(&For::body, body).with(&For::extent, extent).with(&For::unroll, unroll));
  };
  const Var chunk("chunk", loop.variable->type);
  const Expr chunks = binary(Op::TruncDivide, maximum(loop.extent, 0), size);
  const Stmt one = part(chunk * size, integer(size, chunk->type), For::kUnrollFully);
  return block({{For{.variable = chunk, .extent = chunks, .body = one, .unroll = 1}, stmt.where()},
                part(chunks * size, loop.extent - chunks * size, kLeastFactor)});
}

Stmt with_loads_in_flight(const For& loop, const Stmt& stmt, int64_t bytes) {
  if (loop.unroll != 0) return stmt;
  Round round;
  round.add(loop.body, 1, Dependence::on_variables(loop.body, {loop.variable}));
  const std::optional<int64_t> extent = loop.extent.constant();
  if (!round.is_plain || round.bytes == 0 ||
      (extent && *extent <= kFewRounds && *extent * round.statements <= kFewStatements))
    return stmt;
  const int64_t factor = std::min(bytes / std::max<int64_t>(round.bytes, 2 * kRegisterBytes),
                                  kMostStatements / std::max<int64_t>(round.statements, 1));
  if (factor < kLeastFactor) return stmt;
  // The rounds that are left over run one at a time, so an unknown count takes no more than the least factor at once.
  if (!extent && factor >= kLeastFactor * kLeastFactor)
    return in_chunks(loop, stmt, factor < kFewRounds ? kLeastFactor * kLeastFactor : kFewRounds);
  int64_t chosen = extent ? std::min(factor, *extent) : kLeastFactor;
  while (extent && *extent % chosen != 0 && !is_power_of_two(chosen)) --chosen;
  return stmt.with(&For::unroll, static_cast<int>(chosen));
}

/// Takes out of a loop the one test around all its work that every round answers alike, as that of an idle thread.
Stmt without_branch(const For& loop, const Stmt& stmt) {
  Stmts taken = loop.unroll == 0 ? statements_of(loop.body) : Stmts();
  const auto place = std::ranges::find_if(taken, &Stmt::is<If>);
  if (place == taken.end()) return stmt;
  const If branch = *place->as<If>();
  if (branch.otherwise || branch.condition->reads_memory || uses_definitions_of(branch.condition, stmt)) return stmt;
  *place = {};
  const Stmt idle = block(taken);
  const auto is_work = [](const Stmt& inner) {
    return inner.is<Store>() ? inner.as<Store>()->to.buffer->scope != Scope::Local : !inner.is<Block, For, Let>();
  };
  *place = branch.then;
  Round round;
  round.add(branch.then, 1, Dependence::on_variables(loop.body, {loop.variable}));
  if (!round.is_plain || round.bytes == 0 || any_of(idle, is_work)) return stmt;
  return when(branch.condition, stmt.with(&For::body, block(taken)),
              idle ? duplicate(stmt.with(&For::body, idle)) : Stmt());
}

}  // namespace

Launch unroll_loads(Launch launch, const Context& context) {
  const Target& target = context.target;
  if (!target.shaders.unrolls) return launch;
  const bool is_small = !contains<MatrixMultiply>(launch.body) &&
                        launch.grid.front().constant().value_or(INT64_MAX) <= target.processors &&
                        target.registers_on_entry(launch.threads) >= target.max_registers;
  launch.body = rewrite_each<For>(launch.body, without_branch);
  launch.body = rewrite_each<For>(launch.body, [&](const For& loop, const Stmt& stmt) {
    return with_loads_in_flight(loop, stmt, is_small ? kBytesInSmallGrid : kBytesInFlight);
  });
  return launch;
}

}  // namespace tegula
