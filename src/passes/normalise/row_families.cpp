#include "passes/normalise/row_families.h"

#include <algorithm>

#include "analysis/address.h"
#include "analysis/definitions.h"
#include "analysis/dependence.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/cost/trips.h"

namespace tegula {
namespace {

/// The warp that holds a row's head and tail runs both ways, so there must be several others.
constexpr int64_t kShortestRowBytes = 4000;
constexpr int64_t kShortestRow = kShortestRowBytes / 4;  ///< Wider elements need no help.
/// Of the slots that whole vectors for every thread would make, the part that a row must fill.
constexpr double kLeastFilled = 0.85;

/// Whether a fragment has the loop's shape and is indexed by its axes, leaving aside those of extent 1.
bool is_own_element(const Access& access, const Parallel& loop) {
  const auto long_ones = [](const auto& indices, const Exprs& extents) {
    Exprs kept;
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      if (!extents[axis].is(1)) kept.insert(kept.end(), {indices[axis], extents[axis]});
    }
    return kept;
  };
  const Buffer& fragment = access.buffer;
  return fragment->scope == Scope::Fragment && !fragment->base && !fragment->layout && !fragment->partial &&
         !fragment->shape.back().is(1) &&
         same(long_ones(access.starts, fragment->shape), long_ones(loop.axes, loop.extents));
}

class RowFinder {
 public:
  RowFinder(const Launch& launch, const Context& context)
      : threads_(launch.threads),
        facts_(context.facts(launch)),
        in_launch_(launch.body),
        on_data_(Dependence::on_data(launch.body)) {
    visit(launch.body);
  }

  std::vector<RowFamily> families() const {
    std::vector<RowFamily> found;
    for (const Candidate& candidate : candidates_) {
      RowFamily family = candidate.family;
      const Expr head = head_of(candidate);
      for (RowLoop& row : family.loops) row.head = head ? substitute(head, {{row_, row_axis(row.loop)}}) : head;
      if (head) found.push_back(std::move(family));
    }
    return found;
  }

 private:
  struct Candidate {
    RowFamily family;
    Exprs starts;  ///< The offset of the row in each access to a tensor, in terms of `row_`.
    bool can_turn = true;
  };

  static Expr row_axis(const Parallel& loop) {
    for (size_t axis = 0; axis + 1 < loop.axes.size(); ++axis) {
      if (!loop.extents[axis].is(1)) return loop.axes[axis];
    }
    return 0;
  }

  /// Null unless it is the same for all accesses, from the block's start to its end, and costs them most of a vector.
  Expr head_of(const Candidate& candidate) const {
    const int64_t vector = candidate.family.vector;
    const auto is_fixed = [&](const Buffer& fragment) { return fixed_.contains(fragment); };
    if (!candidate.can_turn || vector <= 2 || std::ranges::any_of(candidate.family.fragments, is_fixed)) return {};
    const Shape shape = constant_extents(candidate.family.loops.front().loop).value();
    const int64_t slots = round_up(volume(shape) / shape.back() * round_up(shape.back(), vector), threads_ * vector);
    if (shape.back() * kVectorBytes / vector < kShortestRowBytes ||
        static_cast<double>(volume(shape)) < kLeastFilled * static_cast<double>(slots)) {
      return {};
    }
    Expr head;
    for (const Expr& start : candidate.starts) {
      const Expr own = facts_.simplify((0 - start) % vector);
      if (facts_.divisible(start, vector / 2) || in_launch_.are_used_by(own) || (head && !same(head, own))) {
        return {};
      }
      head = own;
    }
    return head;
  }

  void visit(const Stmt& stmt) {
    if (stmt.is<Parallel, Copy, Fill>()) {
      const Stmt spelled = stmt.is<Parallel>() ? stmt : as_parallel(stmt);
      if (spelled.as<Parallel>()->extents.back().constant() >= kShortestRow)
        return add(describe(stmt, *spelled.as<Parallel>()));
    }
    note_binding(stmt);
    for (const Access& access : own_accesses(stmt)) fixed_.insert(root(access.buffer));
    const bool outside = among_barriers_;
    among_barriers_ = outside || (stmt.is<For, While>() && trips(stmt) > 1 && contains<Combine>(stmt));
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner); }});
    among_barriers_ = outside;
  }

  void note_binding(const Stmt& stmt) {
    if (const auto* loop = stmt.as<For>(); loop && loop->extent.is(1))
      bindings_[loop->variable.get()] = integer(0, loop->variable->type);
    const auto* let = stmt.as<Let>();
    if (!let || !is_signed(let->value->type) || on_data_.of(let->value)) return;
    if (const Expr value = written_out(let->value); value->size < kLargestChecked && !holds_hash(value))
      bindings_[let->variable.get()] = value;
  }

  Expr written_out(const Expr& expr) const {
    return rewrite(expr,
                   [&](const Expr& node) { return bindings_.contains(node.get()) ? bindings_.at(node.get()) : node; });
  }

  Candidate describe(const Stmt& original, Parallel loop) {
    walk(loop.body, [&](const Stmt& stmt) { note_binding(stmt); });
    loop.body = rewrite_elements(loop.body, [&](Element element) {
      if (element.buffer->scope != Scope::Global) return element;
      for (Expr& index : element.indices) index = written_out(index);
      return element;
    });
    const auto on_column = Dependence::on_variables(loop.body, {loop.axes.back()});
    const auto is_long = [](const Expr& extent) { return !extent.is(1); };
    Candidate found{.can_turn = !among_barriers_ && !any_of(loop.body, orders_memory) && !loop.layout &&
                                !loop.asynchronous && loop.coalesced_width == 0 &&
                                std::ranges::count_if(loop.extents, is_long) <= 2};
    walk(loop.body, [&](const Stmt& stmt) {
      for (const Access& access : own_accesses(stmt)) {
        if (access.buffer->scope == Scope::Local) continue;
        const bool moves = access.starts.empty() ||
                           std::ranges::any_of(access.starts, [&](const Expr& index) { return on_column.of(index); });
        if (moves && !access.starts.empty() && is_own_element(access, loop)) {
          found.family.fragments.insert(access.buffer);
        } else if (const Expr start = moves ? start_of(access, loop) : Expr()) {
          found.starts.push_back(start);
          found.family.vector = std::max(found.family.vector, kVectorBytes / bytes_of(access.buffer->type));
        } else {
          fixed_.insert(root(access.buffer));
          found.can_turn = found.can_turn && !moves;
        }
      }
    });
    found.family.loops.push_back({original, std::move(loop), {}, !found.starts.empty()});
    return found;
  }

  /// Null unless the access runs along a row of an aligned tensor, and its indices read no memory.
  Expr start_of(const Access& access, const Parallel& loop) const {
    if (access.buffer->scope != Scope::Global || access.starts.empty() || base_alignment(access.buffer) < kVectorBytes)
      return {};
    Substitution rows;
    for (size_t axis = 0; axis + 1 < loop.axes.size(); ++axis)
      rows.emplace_back(loop.axes[axis], loop.extents[axis].is(1) ? Expr(0) : Expr(row_));
    const Expr offset = substitute(offset_of({access.buffer, access.starts}), rows);
    if (offset->reads_memory) return {};
    const Expr start = facts_.simplify(offset - cast(offset->type, loop.axes.back()));
    return uses(start, loop.axes.back()) ? Expr() : start;
  }

  /// Joins it with the families that share a fragment with it.
  void add(Candidate joined) {
    const BufferSet own = joined.family.fragments;
    std::erase_if(candidates_, [&](const Candidate& other) {
      const RowFamily& family = other.family;
      if (std::ranges::none_of(own, [&](const Buffer& one) { return family.fragments.contains(one); })) return false;
      joined.family.loops.insert(joined.family.loops.begin(), family.loops.begin(), family.loops.end());
      joined.family.fragments.insert(family.fragments.begin(), family.fragments.end());
      joined.family.vector = std::max(joined.family.vector, family.vector);
      joined.starts.insert(joined.starts.end(), other.starts.begin(), other.starts.end());
      joined.can_turn = joined.can_turn && other.can_turn;
      return true;
    });
    candidates_.push_back(std::move(joined));
  }

  int threads_;
  Facts facts_;
  bool among_barriers_ = false;  ///< Each round of a loop would wait there for the warp that is late.
  Definitions in_launch_;
  Dependence on_data_;
  Var row_{"row"};
  std::map<const ExprNode*, Expr> bindings_;
  BufferSet fixed_;  ///< Buffers that something indexes in another way.
  std::vector<Candidate> candidates_;
};

}  // namespace

std::vector<RowFamily> find_row_families(const Launch& launch, const Context& context) {
  return RowFinder(launch, context).families();
}

}  // namespace tegula
