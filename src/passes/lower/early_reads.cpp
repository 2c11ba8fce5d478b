#include "passes/lower/early_reads.h"

#include <algorithm>
#include <utility>

#include "analysis/liveness.h"
#include "analysis/ownership.h"
#include "ir/loops.h"
#include "ir/traits.h"

namespace tegula {
namespace {

/// The elements that one loop may hold in this way, and those that may stay in registers throughout a serial loop.
constexpr int64_t kMostRead = 32;
constexpr int64_t kMostCarried = 16;
constexpr int64_t kMostSlots = 256;

/// How a load depends on the slot, which is cut into digits of prime extents.
class SlotDigits {
 public:
  SlotDigits(const Var& slot, const Shape& extents, Facts facts) : slot_(slot), facts_(std::move(facts)) {
    int64_t weight = 1;
    for (int64_t rest : extents) {
      for (int64_t prime = 2; rest > 1; ++prime) {
        for (; rest % prime == 0; rest /= prime, weight *= prime) {
          digits_.push_back({Var("digit"), prime});
          facts_ = facts_.within(digits_.back().variable, prime);
          sum_ = sum_ + digits_.back().variable * weight;
        }
      }
    }
  }

  /// The distinct elements that a load reads, numbered from 0.
  struct Distinct {
    int64_t count = 1;
    int64_t run = 1;  ///< How many numbers belong to one run of slots.
    Digits number;    ///< Of a slot: its element's number.
    Digits slot;      ///< Of a number: the first slot that reads that element.
  };

  Distinct distinct(const Expr& load, int64_t run) const {
    const Expr simple = facts_.simplify(substitute(load, {{slot_, sum_}}));
    Distinct found;
    int64_t weight = 1;
    for (const Counter& digit : digits_) {
      if (uses(simple, digit.variable)) {
        found.number.push_back({digit.extent, 0, found.count});
        found.slot.push_back({digit.extent, 0, weight});
        if (run % (weight * digit.extent) == 0) found.run *= digit.extent;
        found.count *= digit.extent;
      } else {
        found.number.push_back({digit.extent});
      }
      weight *= digit.extent;
    }
    return found;
  }

 private:
  Var slot_;
  Facts facts_;
  std::vector<Counter> digits_;
  Expr sum_ = 0;
};

bool waits_for_blocks(const Stmt& stmt) { return traits_of(stmt).waits_for == Peers::OtherBlocks; }

/// Whether `read` needs a variable that `stmt`, or a statement in it, defines.
bool needs_definitions_of(const Stmt& read, const Stmt& stmt) {
  std::set<const ExprNode*> needed;
  walk_exprs(read, [&](const Expr& node) {
    if (node->op == Op::Variable) needed.insert(node.get());
  });
  bool needs = false;
  walk(stmt, [&](const Stmt& inner) {
    visit_fields(inner, {.definition = [&](const Var& variable) { needs = needs || needed.contains(variable.get()); }});
  });
  return needs;
}

}  // namespace

Stmt EarlyReads::take_from(ThreadLoop& loop, const Shape& digits, const Facts& facts) {
  if (!loop.body || loop.extent == 1 || loop.extent > kMostSlots || any_of(loop.body, orders_memory)) return {};
  const SourceLocation where = loop.body.where();
  const Effects effects = effects_of(loop.body);
  const SlotDigits slots(loop.variable, digits, facts);
  std::set<const ExprNode*> defined;
  walk(loop.body, [&](const Stmt& stmt) {
    visit_fields(stmt, {.definition = [&](const Var& variable) { defined.insert(variable.get()); }});
  });
  const auto is_plain = [&](const Expr& index) {
    bool plain = !index->reads_memory;
    walk(index, [&](const Expr& node) { plain = plain && !defined.contains(node.get()); });
    return plain;
  };

  std::map<Expr, Expr, ExprOrder> held;
  int64_t room = kMostRead;
  Stmts reads;
  const auto from_registers = [&](const Expr& node) {
    // A read of a parameter has its own guard, so it is safe to make even where the program might not.
    const Buffer& tensor = node->buffer;
    if (tensor->scope != Scope::Global || root(tensor)->at_address || element_of(node).placed ||
        effects.clobbers(tensor) || !std::ranges::all_of(node->operands, is_plain)) {
      return node;
    }
    const auto [entry, is_new] = held.try_emplace(node, node);
    const SlotDigits::Distinct distinct = is_new ? slots.distinct(node, loop.run) : SlotDigits::Distinct{loop.extent};
    if (distinct.count == loop.extent || distinct.count > room) return entry->second;
    room -= distinct.count;
    const Buffer registers = make_buffer({.name = tensor->name + "_read",
                                          .type = node->type,
                                          .scope = Scope::Local,
                                          .shape = {distinct.count},
                                          .where = where,
                                          .speculative = true});
    const Var number("number");
    const Expr element = substitute(node, {{loop.variable, digit_sum(distinct.slot, 0, number)}});
    const ThreadLoop reading{.variable = number,
                             .extent = distinct.count,
                             .body = assign({registers, {number}, true}, element, where),
                             .run = distinct.run,
                             .must_unroll = true};
    std::vector<std::string> methods;
    // One round of a loop makes one statement of it, however many instructions it takes.
    const For filling{.variable = Var("once"),
                      .extent = 1,
                      .body = vectorise(reading, facts, target_, methods),
                      .unroll = For::kUnrollFully};
    reads.insert(reads.end(), {{Allocate{registers}, where}, {filling, where}});
    if (!whole_.clobbers(tensor)) movable_.insert(registers);
    loop.must_unroll = loop.must_unroll || distinct.count > 1;
    return entry->second = load({registers, {digit_sum(distinct.number, 0, loop.variable)}, true});
  };
  // A copy that can be asynchronous keeps its own load, though not those in its indices.
  const auto in_expr = [&](const Expr& expr) {
    return rewrite_loads(expr, [&](const Expr& node) {
      return loop.asynchronous && is_float(node->type) ? node : from_registers(node);
    });
  };
  loop.body = rewrite(loop.body, [&](const Stmt& stmt) { return map_fields(stmt, {.expr = in_expr}); });
  return block(reads);
}

bool EarlyReads::starts_read(const Stmts& sequence, size_t index) const {
  const auto* allocate = sequence[index].as<Allocate>();
  return allocate && movable_.contains(allocate->buffer) && index + 1 < sequence.size();
}

Stmt EarlyReads::before_products(const Stmt& sequence) const {
  constexpr size_t kFarthest = 64;
  Stmts parts = statements_of(sequence);
  for (size_t index = 0; index < parts.size() && !movable_.empty(); ++index) {
    if (!starts_read(parts, index)) continue;
    const auto blocks = [](const Stmt& stmt) { return traits_of(stmt).waits_for > Peers::Warp || stmt.is<Assume>(); };
    size_t place = index;
    bool passes_wait = false;
    for (size_t at = index; at-- > 0 && index - at < kFarthest;) {
      if (any_of(parts[at], blocks) || needs_definitions_of(parts[index + 1], parts[at])) break;
      passes_wait = passes_wait || (parts[at].is<Wait>() && parts[at].as<Wait>()->queue == Queue::Matrix);
      if (passes_wait) place = at;
    }
    std::rotate(parts.begin() + place, parts.begin() + index, parts.begin() + index + 2);
  }
  return block(parts);
}

Stmt EarlyReads::extract(const Stmt& stmt, const Stmt& loop, int64_t& room, Stmts& moved) const {
  Stmts parts = statements_of(stmt);
  for (size_t index = 0; index < parts.size(); ++index) {
    if (parts[index].is<If>()) {
      parts[index] =
          map_fields(parts[index], {.stmt = [&](const Stmt& side) { return extract(side, loop, room, moved); }});
    } else if (starts_read(parts, index)) {
      const int64_t count = parts[index].as<Allocate>()->buffer->shape[0]->integer;
      // A vector's guard is made already, and may rely on the tests around it.
      if (count > room || contains<Move>(parts[index + 1]) || needs_definitions_of(parts[index + 1], loop)) continue;
      room -= count;
      moved.push_back(std::exchange(parts[index], {}));
      moved.push_back(std::exchange(parts[++index], {}));
    }
  }
  return block(parts);
}

Stmt EarlyReads::out_of_loop(const Stmt& loop) const {
  const For& node = *loop.as<For>();
  if (movable_.empty() || node.kind == For::Kind::Blocks || any_of(loop, waits_for_blocks)) return loop;
  int64_t room = kMostCarried;
  Stmts moved;
  const Stmt body = extract(node.body, loop, room, moved);
  return moved.empty() ? loop : block({block(moved), loop.with(&For::body, body)});
}

}  // namespace tegula
