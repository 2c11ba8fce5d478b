#include "passes/lower/vectorise.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "analysis/liveness.h"
#include "ir/jumps.h"
#include "ir/loops.h"
#include "passes/lower/wide_access.h"
#include "passes/shared/zero.h"

namespace tegula {
namespace {

constexpr int64_t kSmallestAsynchronousBytes = 4;
/// A longer loop that need not be unrolled is unrolled by `kUnrollFactor`, for a few accesses in flight.
constexpr int64_t kMostUnrolled = 16;
constexpr int kUnrollFactor = 4;
/// A loop that only names values and stores one mostly waits for memory, and is unrolled this many times further.
constexpr int kFurtherIfShort = 4;

bool is_memory(const Buffer& buffer) { return buffer->scope == Scope::Global || buffer->scope == Scope::Shared; }

bool same_element(const Element& a, const Element& b) { return a.buffer == b.buffer && same(a.indices, b.indices); }

struct ElementOrder {
  bool operator()(const Element& a, const Element& b) const {
    if (a.buffer != b.buffer) return BufferOrder()(a.buffer, b.buffer);
    return std::ranges::lexicographical_compare(a.indices, b.indices, ExprOrder());
  }
};

/// Whether `expr` reads nothing but variables, and elements that are read in any case.
bool reads_nothing_new(const Expr& expr, const std::set<Expr, ExprOrder>& read_anyway) {
  bool is_safe = true;
  walk_loads(expr, [&](const Expr& node) {
    const bool is_variable = node->buffer->scope == Scope::Local && same(node->buffer->shape, Exprs{1});
    is_safe = is_safe && (is_variable || read_anyway.contains(node));
  });
  return is_safe;
}

bool has_plain_indices(const Element& element) {
  return std::ranges::none_of(element.indices, [](const Expr& index) { return index->reads_memory; });
}

/// An element of memory that every iteration of a body touches.
struct Candidate {
  Element element;
  bool loads = false;  ///< Its old value is read.
  bool stores = false;
  bool adds = false;     ///< The store is an atomic addition.
  bool certain = false;  ///< Some read of it is under no condition.
  SourceLocation where;  ///< Of its first access.
};

/// Whether two elements differ, in whichever iterations of a group each is taken.
using AreApart = std::function<bool(const Element&, const Element&)>;

/// The accesses of `body` that can be made before it or after it instead. Each comes before those in its indices.
std::vector<Candidate> find_candidates(const Stmt& body, const Target& target, const AreApart& are_apart = {}) {
  if (any_of(body, orders_memory)) return {};
  std::vector<Candidate> found;
  std::map<Element, size_t, ElementOrder> positions;
  SourceLocation where;
  const auto entry = [&](const Element& element) -> Candidate& {
    const auto [known, is_new] = positions.try_emplace(element, found.size());
    return is_new ? found.emplace_back(Candidate{.element = element, .where = where}) : found[known->second];
  };
  std::vector<Element> left_in_place;
  std::set<Expr, ExprOrder> read_anyway;
  const auto is_safe_index = [&](const Expr& index) { return reads_nothing_new(index, read_anyway); };
  // A read of a parameter has its own guard, so it is safe to make even where the program might not.
  const std::function<void(const Expr&, bool)> add_loads = [&](const Expr& expr, bool certain) {
    for (const Expr& operand : expr->operands) {
      if (operand->reads_memory)
        add_loads(operand, certain && (!is_lazy(expr->op) || &operand == expr->operands.data()));
    }
    if (expr->op == Op::Load && certain) read_anyway.insert(expr);
    if (expr->op != Op::Load || !is_memory(expr->buffer) || element_of(expr).placed) return;
    if (!certain && (expr->buffer->scope != Scope::Global || root(expr->buffer)->at_address ||
                     !std::ranges::all_of(expr->operands, is_safe_index))) {
      return left_in_place.push_back(element_of(expr));
    }
    Candidate& candidate = entry(element_of(expr));
    candidate.loads = candidate.loads || !candidate.stores;
    candidate.certain = candidate.certain || certain;
  };
  for (const Stmt& stmt : statements_of(body)) {
    where = stmt.where();
    visit_fields(stmt, {.expr = [&](const Expr& expr) { add_loads(expr, true); }});
    const auto* atomic = stmt.as<Atomic>();
    if (const auto* store = stmt.as<Store>(); store && is_memory(store->to.buffer)) {
      entry(store->to).stores = true;
    } else if (atomic && atomic->kind == Atomic::Kind::Add && !atomic->previous &&
               atomic->order == MemoryOrder::Relaxed && target.atomic_vector_bytes > 0 &&
               atomic->at.buffer->scope == Scope::Global && is_float(atomic->value->type) &&
               (bytes_of(atomic->value->type) == 2 || bytes_of(atomic->value->type) == 4)) {
      entry(atomic->at).stores = entry(atomic->at).adds = true;
    } else if (!stmt.is<Store, Let>()) {
      // A branch or loop may read the old value of an element that a later statement stores.
      for (const Buffer& read : effects_of(stmt).reads) {
        if (is_memory(read)) found.push_back({{read}});
      }
    }
  }
  // So may a lazy operand, unless the element is loaded anyway.
  for (const Element& element : left_in_place) {
    if (!positions.contains(element) || !entry(element).loads) found.push_back({{element.buffer}});
  }

  const Effects effects = effects_of(body);
  std::set<const ExprNode*> defined;
  walk(body, [&](const Stmt& stmt) {
    visit_fields(stmt, {.definition = [&](const Var& variable) { defined.insert(variable.get()); }});
  });
  const auto is_fixed = [&](const Expr& index) {
    bool fixed = true;
    walk(index, [&](const Expr& node) {
      fixed = fixed && !defined.contains(node.get()) && (node->op != Op::Load || !effects.clobbers(node->buffer));
    });
    return fixed;
  };
  BufferSet read_in_place;
  for (const Candidate& candidate : found) {
    if (candidate.element.indices.empty()) read_in_place.insert(root(candidate.element.buffer));
  }
  std::vector<Access> accesses;
  walk(body, [&](const Stmt& stmt) { std::ranges::copy(own_accesses(stmt), std::back_inserter(accesses)); });
  // Any other access to a buffer that the body writes must be to this same element, or to none that the group has here.
  // Otherwise their order would change.
  const auto is_movable = [&](const Candidate& candidate) {
    const Buffer& owner = root(candidate.element.buffer);
    if (candidate.element.indices.empty() || (owner->at_address && contains<Allocate>(body))) return false;
    if (!std::ranges::all_of(candidate.element.indices, is_fixed)) return false;
    if (!effects.clobbers(owner)) return true;
    constexpr int kMostCompared = 16;
    int own = 0;
    int compared = 0;
    const auto keeps_order = [&](const Access& access) {
      if (!Effects{{}, {root(access.buffer)}}.clobbers(owner)) return true;
      const Element other{access.buffer, access.starts};
      if (same_element(other, candidate.element)) {
        ++own;
        return (access.kind == Access::Kind::Atomic) == candidate.adds &&
               (candidate.stores || access.kind == Access::Kind::Read);
      }
      return are_apart && other.buffer == candidate.element.buffer && !other.indices.empty() &&
             ++compared <= kMostCompared && std::ranges::all_of(other.indices, is_fixed) &&
             are_apart(candidate.element, other);
    };
    return !read_in_place.contains(owner) && std::ranges::all_of(accesses, keeps_order) &&
           (!candidate.adds || own == 1);
  };
  std::vector<Candidate> movable;
  std::copy_if(found.rbegin(), found.rend(), std::back_inserter(movable), is_movable);
  return movable;
}

/// Lowers the iterations of a loop in groups of `width`.
class Group {
 public:
  Group(const ThreadLoop& loop, int64_t width, const Expr& number, const Target& target,
        std::vector<std::string>& methods)
      : loop_(loop), width_(width), first_(number * width), target_(target), methods_(methods) {}

  /// Null if no access gains by it.
  Stmt lower(const Stmt& body, const Facts& facts, bool converged) {
    const Stmts parts = statements_of(body);
    const Effects effects = effects_of(body);
    Stmts bindings;
    Facts known = facts;
    for (auto part = parts.begin(); part + 1 != parts.end() && part->is<Let>(); ++part) {
      const Expr& own = part->as<Let>()->value;
      const Expr value = effects_of(own).conflicts(effects) ? Expr() : if_constant(own, known);
      if (!value) break;
      known = known.after(bindings.emplace_back(part->with(&Let::value, value)));
    }
    if (!bindings.empty()) {
      const Stmt rest = lower(block({parts.begin() + std::ssize(bindings), parts.end()}), known, false);
      return rest ? block({block(bindings), rest}) : rest;
    }
    if (const auto* branch = body.as<If>();
        branch && !branch->otherwise && !effects_of(branch->condition).conflicts(effects)) {
      bool all_or_none = true;
      const Expr all = for_all(branch->condition, facts, all_or_none);
      const Stmt wide = all ? lower(branch->then, facts, false) : Stmt();
      return wide ? when(all, wide, all_or_none ? Stmt() : each(duplicate(body))) : wide;
    }
    if (Stmt opened = open_branch(body, effects, facts, converged)) return opened;
    if (Stmt copy = loop_.asynchronous ? copy_asynchronously(body, facts) : Stmt()) return copy;
    return through_registers(body, facts, converged);
  }

 private:
  /// A version of `body` for the groups in which all iterations take the first side of a branch among its statements,
  /// whose accesses can then be wide. Null if there is no such branch, or if nothing gains by it.
  Stmt open_branch(const Stmt& body, const Effects& effects, const Facts& facts, bool converged) {
    constexpr int kMostVersions = 2;
    Stmts parts = statements_of(body);
    for (Stmt& part : parts) {
      const auto* branch = part.as<If>();
      if (!branch || std::ranges::none_of(buffers_in(part), is_memory) || jumps_out(part) ||
          effects_of(branch->condition).conflicts(effects) || uses_definitions_of(branch->condition, body)) {
        continue;
      }
      bool all_or_none = true;
      const Expr all = for_all(branch->condition, facts, all_or_none);
      const bool always = all && facts.prove(all);
      if (!all || (!always && versions_ == kMostVersions)) continue;
      versions_ += always ? 0 : 1;
      const If original = *branch;
      part = original.then;
      const Stmt wide = lower(block(parts), facts.assuming(all), converged && always);
      if (!wide || always) return wide;
      part = original.otherwise;
      const Stmt rest = duplicate(all_or_none ? block(parts) : body);
      const Stmt other = all_or_none && rest ? lower(rest, facts, false) : Stmt();
      return when(all, wide, other ? other : each(rest));
    }
    return {};
  }

  Expr at_member(const Expr& expr, const Expr& member) const {
    return substitute(expr, {{loop_.variable, first_ + member}});
  }

  Stmt each(const Stmt& body) const {
    return repeat(
        "member", width_,
        [&](const Expr& member) {
          return substitute(body, {{loop_.variable, first_ + member}});
        },
        For::kUnrollFully);
  }

  /// `expr` without the loop's variable, if it is the same throughout the group; else null.
  Expr if_constant(const Expr& expr, const Facts& facts) const {
    const Var member("member");
    return uses(facts.within(member, width_).simplify(at_member(expr, member)), member) ? Expr() : at_member(expr, 0);
  }

  /// Whether `condition` holds throughout the group; null if that takes more than a test of the two ends.
  Expr for_all(const Expr& condition, const Facts& facts, bool& all_or_none) const {
    if (Expr constant = if_constant(condition, facts)) return constant;
    const Exprs& sides = condition->operands;
    if (condition->op == Op::And) {
      const Expr left = for_all(sides[0], facts, all_or_none);
      const Expr right = for_all(sides[1], facts, all_or_none);
      return left && right ? both(left, right) : Expr();
    }
    if ((condition->op != Op::Less && condition->op != Op::LessEqual) || !is_signed(sides[0]->type) ||
        bits_of(sides[0]->type) < 32)
      return {};
    // The condition is gap < 0, which is floor(gap / width) < 0.
    const Expr gap = sides[0] - sides[1] - (condition->op == Op::Less ? 0 : 1);
    if (if_constant(gap / width_, facts)) return at_member(condition, 0);
    const Var member("member");
    const Expr step = facts.simplify(at_member(gap, 1) - at_member(gap, 0));
    if (!step.constant() ||
        !facts.within(member, width_).prove(equal(at_member(gap, member), at_member(gap, 0) + step * member)))
      return {};
    all_or_none = false;
    return both(at_member(condition, 0), at_member(condition, width_ - 1));
  }

  Sweep sweep(const Element& element) const { return {element, loop_.variable, loop_.extent}; }

  void note(CopyInstruction instruction, int64_t bytes) {
    const std::string method = text("{} of {} bytes", name_of(instruction), bytes);
    if (std::ranges::find(methods_, method) == methods_.end()) methods_.push_back(method);
  }

  /// One statement for each instruction of the group, made from its first iteration within the group.
  Stmt each_instruction(const WideAccess& wide, const std::function<Stmt(const Expr&)>& make) const {
    return repeat(
        "piece", width_ / wide.iterations, [&](const Expr& piece) { return make(piece * wide.iterations); },
        For::kUnrollFully);
  }

  Stmt copy_asynchronously(const Stmt& body, const Facts& facts) {
    if (body.is<Block>()) {
      Stmts copies = statements_of(body);
      for (Stmt& copy : copies) copy = copy_asynchronously(copy, facts);
      return std::ranges::all_of(copies, &Stmt::operator bool) ? block(copies) : Stmt();
    }
    const auto* store = body.as<Store>();
    if (!store || store->to.buffer->scope != Scope::Shared) return {};
    const bool chooses = store->value->op == Op::Select && is_zero(store->value->operands[2]);
    const Expr& value = chooses ? store->value->operands[1] : store->value;
    bool all_or_none = true;
    const Expr wanted = chooses ? for_all(store->value->operands[0], facts, all_or_none) : boolean(true);
    if (value->op != Op::Load || value->buffer->scope != Scope::Global || !is_zero(outside_value(value->buffer)) ||
        !wanted || !all_or_none)
      return {};

    const int64_t bytes = bytes_of(value->type);
    for (int64_t count = width_; count * bytes >= kSmallestAsynchronousBytes; count /= 2) {
      const auto from = as_run(sweep(element_of(value)), count, facts);
      const auto to = as_run(sweep(store->to), count, facts);
      if (!from || !to || !from->all_or_none) continue;
      note(CopyInstruction::Asynchronous, count * bytes);
      return each_instruction(*from, [&](const Expr& member) -> Stmt {
        const Expr valid = both(wanted, from->at(from->inside, first_ + member));
        return {Move{.instruction = CopyInstruction::Asynchronous,
                     .to = {store->to.buffer, {to->at(to->offset, first_ + member)}, true},
                     .from = {value->buffer, {from->at(from->offset, first_ + member)}, true},
                     .count = static_cast<int>(count),
                     .valid = valid.is(1) ? Expr() : valid},
                body.where()};
      });
    }
    return {};
  }

  /// Moves a candidate between memory and `registers`, which hold its elements for the group in order.
  Stmt transfer(const Candidate& candidate, const WideAccess& wide, const Element& registers, bool stores) const {
    const SourceLocation& where = candidate.where;
    return each_instruction(wide, [&](const Expr& start) -> Stmt {
      const auto in_registers = [&](const Expr& position) {
        return Element{
            registers.buffer, {registers.indices[0] + start / wide.iterations * wide.elements + position}, true};
      };
      const Element memory{candidate.element.buffer, {wide.at(wide.offset, first_ + start)}, true};
      const Stmt move(Move{.instruction = wide.instruction,
                           .to = stores ? memory : in_registers(0),
                           .from = stores ? in_registers(0) : memory,
                           .count = static_cast<int>(wide.elements),
                           .adds = candidate.adds},
                      where);
      // Zeroing the registers a word at a time keeps narrow elements packed.
      const Expr inside = wide.at(wide.inside, first_ + start);
      if (!stores && wide.all_or_none && !inside.constant() && is_zero(outside_value(memory.buffer)) &&
          target_.has(CopyInstruction::Asynchronous)) {
        return move.with(&Move::valid, inside);
      }
      const auto one_by_one = [&](const Expr& member) -> Stmt {
        const Element own = in_registers(substitute(wide.position, {{wide.member, member}}));
        const Element element = sweep(candidate.element).at(first_ + start + member);
        if (!stores) return assign(own, wide.all_or_none ? outside_value(element.buffer) : load(element), where);
        if (wide.all_or_none) return {};
        return candidate.adds ? Stmt(Atomic{Atomic::Kind::Add, element, load(own)}, where)
                              : assign(element, load(own), where);
      };
      return when(inside, move, repeat("member", wide.iterations, one_by_one, For::kUnrollFully));
    });
  }

  std::optional<WideAccess> widen(const Candidate& candidate, const Facts& facts, bool converged) const {
    const Sweep swept = sweep(candidate.element);
    auto wide = as_vector(swept, std::gcd(width_, loop_.run), candidate.stores, facts);
    const bool is_full = wide && wide->elements * bytes_of(candidate.element.buffer->type) == kVectorBytes;
    if (is_full || !converged || (candidate.loads && candidate.stores)) return wide;
    const auto matrices = as_matrices(swept, loop_.lane, candidate.stores, facts, target_);
    return matrices && width_ % matrices->iterations == 0 ? matrices : wide;
  }

  /// For a body that only copies `candidate` to or from consecutive registers: the first of those.
  std::optional<Element> own_registers(const Stmt& body, const Candidate& candidate, const WideAccess& wide,
                                       const Facts& facts) const {
    const auto* store = body.as<Store>();
    if (!store || store->value->op != Op::Load || wide.elements != wide.iterations) return std::nullopt;
    const Element other = candidate.stores ? element_of(store->value) : store->to;
    const Element own = candidate.stores ? store->to : element_of(store->value);
    if (!other.placed || other.buffer->scope != Scope::Fragment || !same_element(own, candidate.element))
      return std::nullopt;
    const Var member("member");
    const Expr start = facts.simplify(at_member(other.indices[0], 0));
    const bool consecutive =
        facts.within(member, width_).prove(equal(at_member(other.indices[0], member), start + member)) &&
        facts.within(wide.member, wide.iterations).prove(equal(wide.position, wide.member));
    return consecutive && facts.divisible(start, wide.elements) ? std::optional(Element{other.buffer, {start}, true})
                                                                : std::nullopt;
  }

  Stmt through_registers(Stmt body, const Facts& facts, bool converged) {
    const SourceLocation where = body.where();
    Stmts before, after;
    std::map<Element, Element, ElementOrder> moved;
    BufferSet parts;
    const auto redirect = [&] {
      body = rewrite_elements(
          body, [&](const Element& element) { return moved.contains(element) ? moved.at(element) : element; });
    };
    const auto are_apart = [&](const Element& a, const Element& b) {
      const Var one("member"), other("member");
      const Facts known = facts.within(one, width_).within(other, width_);
      for (size_t axis = 0; axis < a.indices.size() && has_plain_indices(a) && has_plain_indices(b); ++axis) {
        const Interval gap = known.bounds(at_member(a.indices[axis], one) - at_member(b.indices[axis], other));
        if (gap.least > 0 || gap.most < 0) return true;
      }
      return false;
    };
    for (const Candidate& candidate : find_candidates(body, target_, are_apart)) {
      const auto wide = widen(candidate, facts, converged);
      if (!wide) continue;
      const Buffer& memory = candidate.element.buffer;
      note(wide->instruction, wide->elements * bytes_of(memory->type));
      if (const auto registers = own_registers(body, candidate, *wide, facts); registers && before.empty()) {
        return transfer(candidate, *wide, *registers, candidate.stores);
      }
      const Buffer registers = make_buffer({.name = memory->name + "_part",
                                            .type = memory->type,
                                            .scope = Scope::Local,
                                            .shape = {width_ / wide->iterations * wide->elements},
                                            .where = where,
                                            .speculative = !candidate.stores && !candidate.certain});
      before.emplace_back(Allocate{registers}, where);
      if (candidate.loads) before.push_back(transfer(candidate, *wide, {registers, {0}}, false));
      if (candidate.stores) after.insert(after.begin(), transfer(candidate, *wide, {registers, {0}}, true));

      const Expr member = loop_.variable % width_;
      const Expr position = member / wide->iterations * wide->elements +
                            substitute(wide->position, {{wide->member, member % wide->iterations}});
      moved.emplace(candidate.element, Element{registers, {position}, true});
      parts.insert(registers);
      // It would no longer be recognised once the loads in its indices have moved.
      if (!has_plain_indices(candidate.element)) redirect();
    }
    if (before.empty()) return {};
    redirect();
    body = rewrite_each<Atomic>(body, [&](const Atomic& atomic, const Stmt& stmt) {
      return parts.contains(atomic.at.buffer) ? assign(atomic.at, atomic.value, stmt.where()) : stmt;
    });
    return block({block(before), each(body), block(after)});
  }

  const ThreadLoop& loop_;
  int64_t width_;
  Expr first_;
  int versions_ = 0;
  const Target& target_;
  std::vector<std::string>& methods_;
};

/// Enough iterations for the widest instruction that any access of the loop can use.
int64_t group_width(const ThreadLoop& loop, const Facts& facts, const Target& target) {
  int64_t width = 1;
  for (const Buffer& buffer : buffers_in(loop.body)) {
    if (is_memory(buffer)) width = std::max(width, std::gcd(loop.run, kVectorBytes / bytes_of(buffer->type)));
  }
  for (const Candidate& candidate : loop.lane ? find_candidates(loop.body, target) : std::vector<Candidate>()) {
    if (loop.run * bytes_of(candidate.element.buffer->type) >= kVectorBytes && loop.run == loop.extent) continue;
    const auto matrices =
        as_matrices({candidate.element, loop.variable, loop.extent}, loop.lane, candidate.stores, facts, target);
    if (matrices) width = std::max(width, matrices->iterations);
  }
  return width;
}

}  // namespace

Stmt vectorise(const ThreadLoop& loop, const Facts& facts, const Target& target, std::vector<std::string>& methods) {
  if (!loop.body) return {};
  const Stmts parts = statements_of(loop.body);
  const bool only_stores = parts.back().is<Store>() &&
                           std::all_of(parts.begin(), parts.end() - 1, [](const Stmt& part) { return part.is<Let>(); });
  const auto unroll = [&](int64_t extent) {
    const int further = only_stores && target.shaders.unrolls ? kFurtherIfShort : 1;
    const bool is_short = extent <= std::max<int64_t>(kMostUnrolled, 2 * kUnrollFactor * further);
    return loop.must_unroll || is_short ? For::kUnrollFully : kUnrollFactor * further;
  };
  const int64_t width = target.has(CopyInstruction::Vector) ? group_width(loop, facts, target) : 1;
  const int64_t groups = loop.extent / width;
  const auto grouped = [&](const Expr& number) {
    return Group(loop, width, number, target, methods)
        .lower(loop.body, facts.assuming(both(number >= 0, number < groups)), loop.lane.get() != nullptr);
  };
  if (Stmt wide = width > 1 || loop.asynchronous ? repeat("group", groups, grouped, unroll(groups)) : Stmt())
    return wide;
  const auto alone = [&](const Expr& iteration) { return substitute(loop.body, {{loop.variable, iteration}}); };
  return repeat(loop.variable->name, loop.extent, alone, unroll(loop.extent));
}

}  // namespace tegula
