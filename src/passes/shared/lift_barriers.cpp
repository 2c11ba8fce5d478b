#include "passes/shared/lift_barriers.h"

#include <algorithm>
#include <numeric>

#include "analysis/evaluate.h"
#include "analysis/shuffles.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "ir/visit.h"

namespace tegula {
namespace {

/// Whether a thread that was not meant to compute `expr` could read memory or divide by zero in it.
bool needs_its_guard(const Expr& expr) {
  bool divides = false;
  walk(expr, [&](const Expr& node) {
    const bool is_division = node->op == Op::FloorDivide || node->op == Op::FloorModulo ||
                             node->op == Op::TruncDivide || node->op == Op::TruncModulo;
    divides = divides || (is_division && !node->operands[1].constant());
  });
  return divides || expr->reads_memory;
}

/// A loop's body in which each `break` clears `alive` and goes on to the next round.
Stmt breaking_by_flag(const Stmt& stmt, const Element& alive) {
  if (const auto* jump = stmt.as<Jump>(); jump && jump->breaks)
    return block({assign(alive, boolean(false), stmt.where()), stmt.with(&Jump::breaks, false)});
  if (!jumps_out(stmt)) return stmt;
  return map_fields(stmt, {.stmt = [&](const Stmt& inner) { return breaking_by_flag(inner, alive); }});
}

bool breaks_out(const Stmt& stmt) {
  bool found = stmt.is<Jump>() && stmt.as<Jump>()->breaks;
  if (!stmt.is<For, While>()) visit_fields(stmt, {.stmt = [&](const Stmt& inner) { found |= breaks_out(inner); }});
  return found;
}

/// Each function takes `active`, which reads no memory, and holds in the threads that would have run its statement.
class BarrierLifter {
 public:
  BarrierLifter(const Launch& launch, const Threads& team, const Dependence& varies, bool warps_too)
      : thread_(launch.thread), team_(team), varies_(varies), warps_too_(warps_too) {}

  Stmt lift(const Stmt& stmt) {
    if (!stmt.is<Team>()) return lift_sequence(stmt, boolean(true));
    members_ = stmt;
    return lift_sequence(stmt.as<Team>()->body, boolean(true));
  }

 private:
  bool is_lifted(const Stmt& stmt) const {
    return is_team_barrier(stmt) || is_partial_shuffle(stmt) ||
           (warps_too_ && stmt.is<Barrier>() && stmt.as<Barrier>()->span == Barrier::Span::Warp);
  }

  bool holds_lifted(const Stmt& stmt) const {
    return !stmt.is<Team>() && any_of(stmt, [&](const Stmt& inner) { return is_lifted(inner); });
  }

  Stmt guard(const Expr& active, const Stmt& stmt) const {
    const Stmt guarded = when(active, stmt);
    return members_ && guarded ? members_.with(&Team::body, guarded) : guarded;
  }

  bool is_agreed(const Expr& expr) const {
    bool is_own = false;
    walk(expr, [&](const Expr& node) { is_own = is_own || own_values_.contains(node.get()); });
    return !is_own && !needs_its_guard(expr) && !varies_.of(expr);
  }

  /// A new variable of each thread that starts from zero.
  static Element new_cell(const std::string& name, DType type, Stmts& steps, const SourceLocation& where) {
    const Element cell{make_buffer(name, type, Scope::Local, {1}, where), {0}};
    steps.insert(steps.end(), {{Allocate{cell.buffer}, where}, assign(cell, number(0, type), where)});
    return cell;
  }

  /// Runs `stmt`, which binds `result`, so that the steps after it see that. It is zero in the other threads.
  void bind(const Stmt& stmt, const Var& result, const Expr& active, Stmts& steps) {
    const SourceLocation& where = stmt.where();
    const Element cell = new_cell(result->name, result->type, steps, where);
    steps.push_back(guard(active, duplicate(block({stmt, assign(cell, result, where)}))));
    steps.emplace_back(Let{result, load(cell)}, where);
    own_values_.insert(result.get());
  }

  /// `value` in a form that any thread may evaluate, at any later step.
  Expr settled(const Expr& value, const Expr& active, Stmts& steps, const SourceLocation& where) {
    if (!needs_its_guard(value)) return value;
    const Var result("value", value->type);
    bind({Let{result, value}, where}, result, active, steps);
    return result;
  }

  Stmt lift_sequence(const Stmt& body, const Expr& active) {
    const Stmts statements = statements_of(body);
    const auto holds = [&](const Stmt& stmt) { return holds_lifted(stmt); };
    const auto tail = std::find_if(statements.rbegin(), statements.rend(), holds).base();
    Stmts steps;
    Stmts run;
    for (const Stmt& stmt : Stmts(statements.begin(), tail)) {
      Var result;
      if (!stmt.is<For, Parallel>())
        visit_fields(stmt, {.definition = [&](const Var& variable) { result = variable; }});
      if (!result && !stmt.is<Allocate>() && !holds(stmt)) {
        run.push_back(stmt);
        continue;
      }
      steps.push_back(guard(active, block(std::exchange(run, {}))));
      const auto* let = stmt.as<Let>();
      if (const auto* allocate = stmt.as<Allocate>(); allocate && allocate->address) {
        const Expr address = settled(allocate->address, active, steps, stmt.where());
        steps.push_back(stmt.with(&Allocate::address, address));
      } else if (is_partial_shuffle(stmt)) {
        Shuffle shuffle = *stmt.as<Shuffle>();
        shuffle.value = settled(shuffle.value, active, steps, stmt.where());
        shuffle.lane = settled(shuffle.lane, active, steps, stmt.where());
        if (shuffle.kind == Shuffle::Kind::Ballot && !is_match(shuffle)) shuffle.value = both(active, shuffle.value);
        steps.emplace_back(std::move(shuffle), stmt.where());
      } else if (allocate || is_lifted(stmt) || (let && !needs_its_guard(let->value))) {
        if (let && !is_agreed(let->value)) own_values_.insert(result.get());
        steps.push_back(stmt);
      } else if (result) {
        bind(stmt, result, active, steps);
      } else {
        steps.push_back(stmt.is<If>() ? lift_branch(stmt, active) : lift_loop(stmt, active));
      }
    }
    steps.push_back(guard(active, block({tail, statements.end()})));
    return block(steps);
  }

  Stmt lift_branch(const Stmt& stmt, const Expr& active) {
    const If& branch = *stmt.as<If>();
    if (is_agreed(branch.condition))
      return map_fields(stmt, {.stmt = [&](const Stmt& side) { return lift_sequence(side, active); }});
    Stmts steps;
    const Expr taken = settled(branch.condition, active, steps, stmt.where());
    steps.push_back(lift_sequence(branch.then, both(active, taken)));
    steps.push_back(lift_sequence(branch.otherwise, both(active, negation(taken))));
    return block(steps);
  }

  /// A value that all threads agree on and that `expr` exceeds in none (or with `upper` false, is under in none).
  /// Null if its form shows none.
  Expr limit_of(const Expr& expr, bool upper) const {
    if (is_agreed(expr)) return expr;
    std::vector<int64_t> threads(team_.count);
    std::iota(threads.begin(), threads.end(), team_.first);
    if (const auto values = evaluate(expr, {{thread_, threads}}, threads.size()))
      return integer(upper ? std::ranges::max(*values) : std::ranges::min(*values), expr->type);
    Exprs limits;
    for (size_t index = 0; index < expr->operands.size(); ++index) {
      bool falls = expr->op == Op::Subtract && index == 1;
      if (expr->op == Op::Multiply || expr->op == Op::FloorDivide) {
        const auto factor = expr->operands[1].constant();
        if (!factor) return {};
        falls = *factor < 0;
      } else if (expr->op == Op::Cast) {
        if (expr->type != DType::Int64 || expr->operands[0]->type != DType::Int32) return {};
      } else if (expr->op != Op::Add && expr->op != Op::Subtract && expr->op != Op::Min && expr->op != Op::Max) {
        return {};
      }
      if (!limits.emplace_back(limit_of(expr->operands[index], upper != falls))) return {};
    }
    return limits.empty() ? Expr() : with_operands(expr, limits);
  }

  /// Steps that leave the loop once `alive` is false in every thread. They need `before` in front of the loop.
  Stmt team_vote(const Element& alive, Stmts& before, const SourceLocation& where) const {
    // Rounds use the two flags in turn, so one barrier orders both the writes before the reads and those before the
    // next writes.
    const Buffer flags = changed(make_buffer("votes", DType::UInt32, Scope::Shared, {2}, where),
                                 [](BufferNode& node) { node.self_ordered = true; });
    const Stmt meet(Barrier{}, where);
    const Element round = new_cell("round", DType::UInt32, before, where);
    const Stmt clear = block({assign({flags, {0}}, 0, where), assign({flags, {1}}, 0, where)});
    before.insert(before.end(), {meet, when(equal(thread_, team_.first), clear), meet});
    const Element flag{flags, {cast(DType::Int32, binary(Op::BitAnd, load(round), 1))}};
    return block({assign(round, load(round) + 1, where), when(load(alive), assign(flag, load(round), where)), meet,
                  when(negation(equal(load(flag), load(round))), {Jump{}, where})});
  }

  static Stmt warp_vote(const Element& alive, const SourceLocation& where) {
    const Var lanes("lanes", DType::UInt32);
    return block(
        {{Shuffle{Shuffle::Kind::Ballot, lanes, load(alive), 0}, where}, when(equal(lanes, 0), {Jump{}, where})});
  }

  Stmt lift_loop(const Stmt& stmt, Expr active) {
    const SourceLocation& where = stmt.where();
    const auto* counted = stmt.as<For>();
    Stmt body = counted ? counted->body : stmt.as<While>()->body;
    Stmts steps;
    Expr limit;
    Expr holds = counted ? boolean(true) : stmt.as<While>()->condition;
    if (counted) {
      const Expr extent = settled(counted->extent, active, steps, where);
      limit = limit_of(extent, true);
      if (!is_agreed(extent)) holds = counted->variable < extent;
    }
    Stmts round;
    if (!limit || breaks_out(body)) {
      const Element alive = new_cell("alive", DType::Bool, steps, where);
      steps.push_back(guard(active, assign(alive, boolean(true), where)));
      if (!holds.is(1)) round.push_back(guard(load(alive), assign(alive, holds, where)));
      const bool by_team = any_of(body, is_team_barrier);
      round.push_back(by_team ? team_vote(alive, steps, where) : warp_vote(alive, where));
      const Var goes("goes", DType::Bool);
      round.emplace_back(Let{goes, load(alive)}, where);
      active = both(active, goes);
      Stmts rest = statements_of(breaking_by_flag(body, alive));
      if (by_team && is_team_barrier(rest.front())) rest.erase(rest.begin());  // The vote has just met.
      body = block(rest);
    }
    round.push_back(lift_sequence(without_continue(body, where), counted ? both(active, holds) : active));
    if (!counted) return block({block(steps), {While{boolean(true), block(round)}, where}});
    For loop = *counted;
    loop.body = block(round);
    loop.extent = limit ? limit : integer(INT32_MAX, loop.variable->type);
    if (!limit) loop.unroll = 0;
    if (loop.kind == For::Kind::Vectorized) loop.kind = For::Kind::Serial;
    return block({block(steps), {std::move(loop), where}});
  }

  Var thread_;
  Threads team_;
  const Dependence& varies_;
  bool warps_too_;
  Stmt members_;                      ///< The Team that is being lifted, if it is one.
  std::set<const void*> own_values_;  ///< Variables that only the active threads have computed.
};

}  // namespace

bool is_team_barrier(const Stmt& stmt) {
  const auto* barrier = stmt.as<Barrier>();
  return barrier && barrier->span == Barrier::Span::Team && barrier->owner == Barrier::Owner::Team;
}

bool is_partial_shuffle(const Stmt& stmt) { return stmt.is<Shuffle>() && stmt.as<Shuffle>()->partial; }

Stmt lift_barriers(const Stmt& stmt, const Launch& launch, const Threads& team, const Dependence& varies,
                   bool warps_too) {
  return BarrierLifter(launch, team, varies, warps_too).lift(stmt);
}

Launch with_room_for_votes(Launch launch, const Target& target) {
  BufferMap planned;
  for (const Buffer& buffer : buffers_in(launch.body)) {
    if (buffer->scope != Scope::Shared || buffer->offset >= 0) continue;
    const int64_t offset = round_up(launch.shared_bytes, Placement::kChunkBytes);
    planned[buffer] = changed(buffer, [&](BufferNode& node) { node.offset = offset; });
    launch.shared_bytes = offset + storage_bytes(buffer);
    if (launch.shared_bytes <= target.shared_bytes) continue;
    throw UnsupportedError(buffer->where,
                           "threads leave this loop at different rounds, so its barriers need {} bytes of "
                           "shared memory, but all {} are in use",
                           storage_bytes(buffer), target.shared_bytes)
        .hint("use smaller tiles, or let all threads run the loop equally often");
  }
  if (!planned.empty()) launch.body = replace_buffers(launch.body, planned);
  return launch;
}

}  // namespace tegula
