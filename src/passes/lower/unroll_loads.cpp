// Unrolls a long serial loop that does little but load, so that the loads of many rounds are in flight together. Left
// to itself, the device's compiler unrolls it two to four times, and the thread then mostly waits for memory.
#include <algorithm>
#include <bit>

#include "analysis/effects.h"
#include "passes/lower/lower.h"

namespace tegula {
namespace {

/// The bytes that a thread should have in flight, and the statements that the unrolled loop may have.
constexpr int64_t kBytesInFlight = 128;
constexpr int64_t kMostStatements = 512;
constexpr int64_t kLeastFactor = 4;
constexpr int64_t kMostFactor = 16;
/// The device's compiler writes out a shorter loop by itself.
constexpr int64_t kFewestRounds = 33;

struct Round {
  int64_t statements = 0;
  int64_t bytes = 0;
  bool is_plain = true;

  void add(const Stmt& stmt, int64_t times, const Var& counter) {
    if (const auto* loop = stmt.as<For>()) {
      is_plain = is_plain && loop->unroll == For::kUnrollFully;
      times = std::min(times * loop->extent.constant().value_or(1), kMostStatements);
    }
    const auto* move = stmt.as<Move>();
    is_plain = is_plain && (stmt.is<Block, For, If, Let, Allocate, Store>() ||
                            (move && move->instruction == CopyInstruction::Vector));
    statements += stmt.is<Let, Store, Move>() ? times : 0;
    const auto count = [&](const Element& from, int64_t elements) {
      if (from.buffer->scope == Scope::Global && uses(from.indices[0], counter))
        bytes += times * std::max<int64_t>(elements * bytes_of(from.buffer->type), kRegisterBytes);
    };
    if (move) count(move->from, move->count);
    visit_fields(
        stmt,
        {.stmt = [&](const Stmt& inner) { add(inner, times, counter); },
         .expr = [&](const Expr& expr) { walk_loads(expr, [&](const Expr& node) { count(element_of(node), 1); }); }});
  }
};

Stmt with_loads_in_flight(const For& loop, const Stmt& stmt) {
  if (loop.unroll != 0 || loop.extent.constant().value_or(kFewestRounds) < kFewestRounds) return stmt;
  Round round;
  round.add(loop.body, 1, loop.variable);
  if (!round.is_plain || round.bytes == 0) return stmt;
  const int64_t factor =
      std::min({kMostFactor, kBytesInFlight / round.bytes, kMostStatements / std::max<int64_t>(round.statements, 1)});
  // The rounds that are left over run one at a time, so an unknown count takes no more than the least factor.
  if (factor < kLeastFactor) return stmt;
  return stmt.with(&For::unroll, static_cast<int>(loop.extent.constant() ? std::bit_floor(static_cast<uint64_t>(factor))
                                                                         : kLeastFactor));
}

}  // namespace

Launch unroll_loads(Launch launch, const Context& context) {
  if (context.target.shaders.unrolls) launch.body = rewrite_each<For>(launch.body, with_loads_in_flight);
  return launch;
}

}  // namespace tegula
