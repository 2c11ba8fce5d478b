#include "analysis/collisions.h"

#include <algorithm>
#include <array>
#include <utility>

#include "analysis/effects.h"
#include "analysis/facts.h"
#include "analysis/folds.h"
#include "analysis/samples.h"
#include "ir/loops.h"

namespace tegula {
namespace {

/// What to expect of a run-time extent: of a parallel axis, and of a serial loop within an iteration.
constexpr int kShortAxis = 32;
constexpr int kShortLoop = 2;
/// Values to try for a size that folds an index back, as in `i % n` or `i % (n // 32)`.
constexpr std::array<int64_t, 3> kSmallSizes{3, 67, 1027};
constexpr int64_t kLargestFollowedName = 256;

bool folds_back(Op op) {
  using enum Op;
  return std::ranges::count(
             std::array{FloorDivide, FloorModulo, TruncDivide, TruncModulo, Min, Max, BitAnd, ShiftRight}, op) != 0;
}

class CollisionFinder {
 public:
  explicit CollisionFinder(const Parallel& loop) : loop_(loop), written_(effects_of(loop.body).writes) {
    walk_exprs(loop.body, [&](const Expr& node) {
      if (node->op == Op::Load && node->buffer->scope != Scope::Local) loads_.insert(node);
    });
    for (size_t axis = 0; axis < loop.axes.size(); ++axis)
      here_.owners.push_back({loop.axes[axis], loop.extents[axis]});
    visit(loop.body);
    for (const auto& [buffer, trails] : trails_) examine_together(buffer, trails);
  }

  std::map<Buffer, Collision, BufferOrder> found;

 private:
  void visit(const Stmt& stmt) {
    if (!stmt) return;
    if (const auto* branch = stmt.as<If>()) {
      visit_side(branch->then, branch->condition);
      return visit_side(branch->otherwise, negation(branch->condition));
    }
    if (const auto* store = stmt.as<Store>(); store && loads_.contains(load(store->to))) examine(*store);
    if (const auto* let = stmt.as<Let>()) names_[let->variable.get()] = let->value;
    if (stmt.is<Atomic, Shuffle>())
      visit_fields(stmt, {.definition = [&](const Var& result) { names_[result.get()] = Expr(); }});
    const auto* serial = stmt.as<For>();
    if (serial) here_.inner.push_back({serial->variable, spelled_out(serial->extent)});
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner); }});
    if (serial) here_.inner.pop_back();
  }

  void visit_side(const Stmt& side, const Expr& test) {
    const size_t outer = here_.tests.size();
    add_test(test);
    visit(side);
    here_.tests.resize(outer);
  }

  void add_test(const Expr& test) {
    if (test->op != Op::And) return here_.tests.push_back(test);
    for (const Expr& part : test->operands) add_test(part);
  }

  /// A load that stands for a value which cannot be followed, and so may differ in each iteration.
  Expr any_data(DType type) const { return cast(type, load({unfollowed_, {loop_.axes.begin(), loop_.axes.end()}})); }

  /// `expr` without the loop's names and variables.
  Expr spelled_out(const Expr& expr, int64_t& budget) const {
    const bool is_variable = expr->op == Op::Load && expr->buffer->scope == Scope::Local;
    if (--budget < 0 || (is_variable && written_.contains(root(expr->buffer)))) return any_data(expr->type);
    if (const auto name = names_.find(expr.get()); name != names_.end())
      return name->second ? spelled_out(name->second, budget) : any_data(expr->type);
    Exprs operands;
    for (const Expr& operand : expr->operands) operands.push_back(spelled_out(operand, budget));
    return with_operands(expr, std::move(operands));
  }

  Expr spelled_out(const Expr& expr) const {
    int64_t budget = kLargestFollowedName;
    return spelled_out(expr, budget);
  }

  static bool varies(const Expr& expr, const Trail& trail) {
    const auto is_used = [&](const Runner& counter) { return uses(expr, counter.variable); };
    return std::ranges::any_of(trail.owners, is_used) || std::ranges::any_of(trail.inner, is_used);
  }

  /// The axes for which no index, the same in all `trails`, is that axis plus an offset.
  std::set<size_t> loose_axes(const std::vector<Trail>& trails) const {
    std::set<size_t> loose;
    for (size_t axis = 0; axis < loop_.axes.size(); ++axis) {
      bool is_pinned = loop_.extents[axis].is(1);
      for (size_t place = 0; place < trails[0].coordinates.size() && !is_pinned; ++place) {
        const Expr& index = trails[0].coordinates[place];
        const auto agrees = [&](const Trail& trail) { return same(trail.coordinates[place], index); };
        is_pinned = uses(index, loop_.axes[axis]) && std::ranges::all_of(trails, agrees) &&
                    !varies(Facts().simplify(index - loop_.axes[axis]), trails[0]);
      }
      if (!is_pinned) loose.insert(axis);
    }
    return loose;
  }

  /// Two iterations that both pass `a == b` agree on `a - b`, whatever the sizes and the data are.
  static Trail with_equalities(Trail trail) {
    const auto has_unknowns = [&](const Expr& test) {
      bool has = false;
      walk(test,
           [&](const Expr& node) { has = has || node->reads_memory || (is_unknown(node) && !varies(node, trail)); });
      return has;
    };
    for (const Expr& test : std::exchange(trail.tests, {})) {
      if (test->op == Op::Equal && is_integer(test->operands[0]->type) && has_unknowns(test)) {
        trail.coordinates.push_back(test->operands[0] - test->operands[1]);
      } else {
        trail.tests.push_back(test);
      }
    }
    return trail;
  }

  /// Leaves out the rounds that only a long run-time extent has.
  static Trail with_short_loops(Trail trail) {
    const auto shorten = [&](Runner& counter, int most) {
      if (!counter.extent.constant()) counter.extent = minimum(counter.extent, most);
    };
    for (Runner& axis : trail.owners) shorten(axis, kShortAxis);
    for (Runner& serial : trail.inner) shorten(serial, kShortLoop);
    return trail;
  }

  /// Assumes that indices from different places differ.
  static Trail with_distinct_data(Trail trail, const Exprs& indices) {
    for (const auto* counters : {&trail.owners, &trail.inner}) {
      for (const Runner& counter : *counters) {
        const auto gathers = [&](const Expr& index) { return is_gathered_by(index, counter.variable); };
        if (std::ranges::any_of(indices, gathers)) trail.coordinates.push_back(counter.variable);
      }
    }
    return trail;
  }

  /// Whether a store at an index from memory is expected to meet another, as in a histogram: there are more iterations
  /// than elements, or it adds into a tile.
  bool is_histogram(const Store& store) const {
    const Buffer& buffer = store.to.buffer;
    const auto shape = constant_extents(loop_);
    const bool is_crowded =
        shape && here_.tests.empty() && element_count(buffer).constant().value_or(INT64_MAX) < volume(*shape);
    return is_crowded || (buffer->scope == Scope::Shared && as_update(store));
  }

  /// Whether iterations meet once a loop is long enough, or a size small enough, for an index to come round again.
  bool meet_at_other_sizes(const Trail& trail) const {
    bool folds = false;
    Sizes sizes;
    const auto note_sizes = [&](const Expr& node) {
      if (is_unknown(node) && !is_float(node->type)) sizes[node] = 0;
    };
    for (const Expr& coordinate : trail.coordinates) {
      walk(coordinate, [&](const Expr& node) {
        if (!folds_back(node->op) || !varies(node, trail)) return;
        folds = true;
        for (const Expr& operand : node->operands) {
          if (!varies(operand, trail)) walk(operand, note_sizes);
        }
      });
    }
    const auto is_open = [](const Runner& counter) { return !counter.extent.constant(); };
    const bool may_be_long =
        std::ranges::any_of(trail.inner, is_open) || (folds && std::ranges::any_of(trail.owners, is_open));
    if (may_be_long && rounds_meet({trail})) return true;
    return !sizes.empty() && std::ranges::any_of(kSmallSizes, [&](int64_t value) {
      for (auto& entry : sizes) entry.second = value;
      return rounds_meet({trail}, sizes);
    });
  }

  void note(const Buffer& buffer, std::set<size_t> axes, bool is_expected) {
    Collision& collision = found[root(buffer)];
    collision.axes.merge(axes);
    collision.is_expected = collision.is_expected || is_expected;
  }

  void examine(const Store& store) {
    const Buffer& buffer = store.to.buffer;
    Trail written = here_;
    for (Expr& test : written.tests) test = spelled_out(test);
    bool is_followed = true;  // A variable may hold another value in each thread.
    for (const Expr& index : store.to.indices) {
      walk_loads(written.coordinates.emplace_back(spelled_out(index)),
                 [&](const Expr& node) { is_followed = is_followed && node->buffer->scope != Scope::Local; });
    }
    trails_[buffer].push_back(written);
    const std::set<size_t> loose = loose_axes({written});
    if (loose.empty()) return;
    const Trail trail = with_equalities(written);
    const Trail brief = with_short_loops(trail);
    if (rounds_meet({brief})) {
      const bool is_shown = is_histogram(store) || rounds_meet({with_distinct_data(brief, written.coordinates)});
      note(buffer, loose, is_followed && is_shown);
    } else if (meet_at_other_sizes(trail)) {
      note(buffer, loose, false);
    }
  }

  /// Two statements may meet, as `Y[i] += a` and `Y[i + 1] += b` do.
  void examine_together(const Buffer& buffer, std::vector<Trail> trails) {
    const auto is_like_first = [&](const Trail& trail) { return same(trail.coordinates, trails[0].coordinates); };
    if (std::ranges::all_of(trails, is_like_first)) return;
    const std::set<size_t> loose = loose_axes(trails);
    for (Trail& trail : trails) trail = with_short_loops(with_equalities(trail));
    if (!loose.empty() && rounds_meet(trails)) note(buffer, loose, false);
  }

  const Parallel& loop_;
  BufferSet written_;
  Buffer unfollowed_ = make_buffer("unfollowed", DType::Int32, Scope::Local, Shape(loop_.axes.size(), 1));
  std::set<Expr, ExprOrder> loads_;
  std::map<const ExprNode*, Expr> names_;
  Trail here_;  ///< The loops and tests around the statement in hand.
  std::map<Buffer, std::vector<Trail>, BufferOrder> trails_;
};

}  // namespace

std::map<Buffer, Collision, BufferOrder> collisions_in(const Parallel& loop) {
  if (loop.axes.empty()) return {};
  return CollisionFinder(loop).found;
}

}  // namespace tegula
