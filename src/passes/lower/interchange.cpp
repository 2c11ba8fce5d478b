// Puts a serial loop outside the loop over a thread's slots.
//
//   for slot: { t = 0; for k: t += A[k, slot] * B[k]; C[slot] = t }
//   =>  for slot: t[slot] = 0;  for k: { for slot: t[slot] += A[k, slot] * B[k] };  for slot: C[slot] = t[slot]
//
// The slots then share their loads, neighbouring elements move as vectors, and the slots' sums overlap in time.
#include "passes/lower/interchange.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "ir/traits.h"
#include "passes/shared/row_loops.h"

namespace tegula {
namespace {

/// The slots that go through a serial loop together, and the registers for their own values.
constexpr int64_t kMostTogether = 32;
constexpr int64_t kMostPrivate = 64;
constexpr int64_t kLargestInlined = 24;

bool lies_in_memory(const Buffer& buffer) { return buffer->scope == Scope::Global || buffer->scope == Scope::Shared; }

/// Whether the order of slots matters to it, or it makes a name that could not be given to each slot.
bool ties_slots(const Stmt& stmt) {
  if (const auto* atomic = stmt.as<Atomic>()) return atomic->previous || orders_memory(stmt);
  if (const auto* allocate = stmt.as<Allocate>()) return allocate->address || allocate->buffer->tiles;
  return !stmt.is<Block, Let, Store, If, For, While, Assume>();
}

class Interchange {
 public:
  Interchange(ThreadLoop loop, const Target& target, std::vector<std::string>& methods)
      : loop_(std::move(loop)), effects_(effects_of(loop_.body)), target_(target), methods_(methods) {
    effects_.writes.insert(loop_.overwritten.begin(), loop_.overwritten.end());
  }

  /// Whether `stmt` is a serial loop that should go outside, or a branch or sequence that holds one.
  bool opens(const Stmt& stmt) const {
    if (const auto* branch = stmt.as<If>()) return opens(branch->then) || opens(branch->otherwise);
    if (stmt.is<Block>())
      return std::ranges::any_of(stmt.as<Block>()->body, [&](const Stmt& one) { return opens(one); });
    const auto* serial = stmt.as<For>();
    if (!serial || serial->kind == For::Kind::Vectorized || serial->extent.constant().value_or(2) < 2 ||
        uses(serial->extent, loop_.variable) || !is_common(serial->extent)) {
      return false;
    }
    // A sum that stays in one element of memory is better kept in a register while the serial loop runs.
    const bool sums_in_place = any_of(stmt, [&](const Stmt& inner) {
      const auto* store = inner.as<Store>();
      const auto moves = [&](const Expr& index) { return uses_definitions_of(index, stmt); };
      return store && lies_in_memory(store->to.buffer) && std::ranges::none_of(store->to.indices, moves);
    });
    // Where slots have rows of their own, the vectors lie along the serial loop.
    const bool slots_share_rows = any_of(stmt, [&](const Stmt& inner) {
      return std::ranges::any_of(own_accesses(inner), [&](const Access& access) {
        return lies_in_memory(access.buffer) && !access.starts.empty() && uses(access.starts.back(), loop_.variable);
      });
    });
    return !sums_in_place && (slots_share_rows || !runs_along_rows(stmt)) &&
           std::ranges::any_of(buffers_in(stmt), lies_in_memory);
  }

  /// Null if the slots' own values would not fit in registers.
  Stmt run(const BufferSet& scratch, const Facts& facts) {
    for (const Buffer& local : scratch) give_each_slot(local);
    Stmt body = with_own_values(loop_.body);
    if (registers_ > kMostPrivate) return {};
    body = rewrite_elements(body, [&](const Element& element) {
      const auto own = arrays_.find(element.buffer);
      if (own == arrays_.end()) return element;
      const Shape shape = constant_shape(element.buffer);
      const Expr within = element.placed ? element.indices[0] : row_major(element.indices, shape);
      return Element{own->second, {loop_.variable * volume(shape) + within}, true};
    });
    Stmts allocations;
    for (const auto& entry : arrays_) allocations.emplace_back(Allocate{entry.second}, body.where());
    loop_.must_unroll = loop_.must_unroll || !arrays_.empty();
    return block({block(allocations), distribute(body, boolean(true), facts)});
  }

 private:
  /// Whether every slot gives `expr` one value, apart from its use of the slot itself, and it is safe to compute early.
  bool is_common(const Expr& expr) const {
    bool common = !expr->reads_memory;
    walk(expr, [&](const Expr& node) {
      const bool divides = node->op >= Op::FloorDivide && node->op <= Op::TruncModulo;
      common = common && !(divides && !node->operands[1].constant());
    });
    const auto binds = [&](const Stmt& stmt) { return stmt.is<Let>() && uses(expr, stmt.as<Let>()->variable); };
    return common && (expr.constant() || !any_of(loop_.body, binds));
  }

  void give_each_slot(const Buffer& local) {
    const int64_t elements = loop_.extent * volume(constant_shape(local));
    arrays_[local] = make_buffer(local->name, local->type, Scope::Local, {elements}, local->where);
    registers_ += ceil_divide(elements * bytes_of(local->type), kRegisterBytes);
  }

  /// A variable that holds `value` for each slot; `steps` gets the store.
  Expr kept(const std::string& name, const Expr& value, Stmts& steps, const SourceLocation& where) {
    const Element cell{make_buffer(name, value->type, Scope::Local, {1}, where), {0}};
    give_each_slot(cell.buffer);
    steps.push_back(assign(cell, value, where));
    return load(cell);
  }

  /// Whether `value` is as cheap to compute again, and the same, anywhere in the body.
  bool can_be_inlined(const Expr& value) const {
    const Effects own = effects_of(value);
    const auto is_cell = [&](const Buffer& read) { return arrays_.contains(read) && effects_.writes.contains(read); };
    return !is_float(value->type) && value->size <= kLargestInlined && !own.conflicts(effects_) &&
           std::ranges::none_of(own.reads, is_cell);
  }

  /// Leaves no name or test whose scope would be cut by a serial loop that goes outside.
  Stmt with_own_values(const Stmt& body) {
    Stmts parts = statements_of(body);
    const auto last = std::find_if(parts.rbegin(), parts.rend(), [&](const Stmt& one) { return opens(one); }).base();
    std::vector<bool> opened;
    for (auto part = parts.begin(); part != last; ++part) opened.push_back(opens(*part));
    Stmts steps;
    Substitution values;
    for (size_t index = 0; index < parts.size(); ++index) {
      Stmt stmt = substitute(parts[index], values);
      const auto* let = stmt.as<Let>();
      if (index >= opened.size() || !(opened[index] || stmt.is<Let, Allocate>())) {
        steps.push_back(stmt);
      } else if (let) {
        const bool inlines = can_be_inlined(let->value);
        values.emplace_back(let->variable,
                            inlines ? let->value : kept(let->variable->name, let->value, steps, stmt.where()));
      } else if (stmt.is<Allocate>()) {
        give_each_slot(stmt.as<Allocate>()->buffer);
      } else {
        if (const auto* branch = stmt.as<If>(); branch && effects_of(branch->condition).conflicts(effects_))
          stmt = stmt.with(&If::condition, kept("holds", branch->condition, steps, stmt.where()));
        steps.push_back(map_fields(stmt, {.stmt = [&](const Stmt& inner) { return with_own_values(inner); }}));
        const Stmt& outer = steps.back();
        outside_.insert(outer.is<For>() ? outer.as<For>()->variable.get() : nullptr);
      }
    }
    return block(steps);
  }

  bool goes_outside(const Stmt& stmt) const {
    return any_of(stmt,
                  [&](const Stmt& one) { return one.is<For>() && outside_.contains(one.as<For>()->variable.get()); });
  }

  /// The loops over slots of `body`, which only the slots that pass `guard` run.
  Stmt distribute(const Stmt& body, const Expr& guard, const Facts& facts) {
    Stmts result, pending;
    const auto flush = [&] {
      ThreadLoop part = loop_;
      part.body = when(guard, block(std::exchange(pending, {})));
      result.push_back(vectorise(part, facts, target_, methods_));
    };
    for (const Stmt& stmt : statements_of(body)) {
      if (!goes_outside(stmt)) {
        pending.push_back(stmt);
        continue;
      }
      flush();
      const auto* branch = stmt.as<If>();
      if (branch && (uses(branch->condition, loop_.variable) || !is_common(branch->condition))) {
        result.push_back(distribute(branch->then, both(guard, branch->condition), facts));
        result.push_back(distribute(branch->otherwise, both(guard, negation(branch->condition)), facts));
        continue;
      }
      // The lanes of a warp may part here.
      const Var lane = std::exchange(loop_.lane, {});
      result.push_back(map_children(
          stmt, facts, [&](const Stmt& inner, const Facts& known) { return distribute(inner, guard, known); }));
      loop_.lane = lane;
    }
    flush();
    return block(result);
  }

  ThreadLoop loop_;
  Effects effects_;
  const Target& target_;
  std::vector<std::string>& methods_;
  BufferMap arrays_;  ///< For each variable, the array with a copy of it for each slot.
  int64_t registers_ = 0;
  std::set<const ExprNode*> outside_;  ///< The variables of the serial loops that go outside.
};

/// Whether what one slot leaves in a variable could reach another, or a variable is seen through a view.
bool shares_variables(const Stmt& body, BufferSet own) {
  bool shares = false;
  walk(body, [&](const Stmt& stmt) {
    if (stmt.is<Allocate>()) own.insert(stmt.as<Allocate>()->buffer);
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->scope != Scope::Local) continue;
      shares = shares || access.buffer->base || (access.kind != Access::Kind::Read && !own.contains(access.buffer));
    }
  });
  return shares;
}

}  // namespace

Stmt over_slots(const ThreadLoop& loop, const BufferSet& scratch, const Facts& facts, const Target& target,
                std::vector<std::string>& methods) {
  const bool applies = loop.extent > 1 && loop.body && Interchange(loop, target, methods).opens(loop.body) &&
                       !any_of(loop.body, ties_slots) && !shares_variables(loop.body, scratch);
  for (int64_t together = std::min(loop.extent, kMostTogether); applies && together > 1; --together) {
    if (loop.extent % together != 0 || (together % loop.run != 0 && loop.run % together != 0)) continue;
    bool fits = true;
    const auto in_group = [&](const Expr& group) {
      ThreadLoop part = loop;
      part.variable = Var(loop.variable->name);
      part.extent = together;
      part.run = std::gcd(loop.run, together);
      part.body = substitute(loop.body, {{loop.variable, group * together + part.variable}});
      const Facts known = facts.assuming(both(group >= 0, group < loop.extent / together));
      Stmt lowered = Interchange(part, target, methods).run(scratch, known);
      fits = static_cast<bool>(lowered);
      return lowered;
    };
    Stmt groups = repeat("slots", loop.extent / together, in_group, loop.must_unroll ? For::kUnrollFully : 1);
    if (fits) return groups;
  }
  return vectorise(loop, facts, target, methods);
}

}  // namespace tegula
