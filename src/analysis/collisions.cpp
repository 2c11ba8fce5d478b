#include "analysis/collisions.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "analysis/facts.h"
#include "analysis/folds.h"
#include "ir/loops.h"

namespace tegula {
namespace {

constexpr int64_t kMostSampledPoints = 4096;
constexpr int64_t kSampledExtent = 32;
constexpr int64_t kLargestFollowedName = 256;

class CollisionFinder {
 public:
  explicit CollisionFinder(const Parallel& loop) : loop_(loop), axes_(loop.axes.begin(), loop.axes.end()) {
    walk_exprs(loop.body, [&](const Expr& node) {
      if (node->op == Op::Load && node->buffer->scope != Scope::Local) loads_.insert(node);
    });
    visit(loop.body);
  }

  Collisions found;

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
    visit_fields(stmt, {.stmt = [&](const Stmt& inner) { visit(inner); }});
  }

  void visit_side(const Stmt& side, const Expr& test) {
    const size_t outer = tests_.size();
    add_test(test);
    visit(side);
    tests_.resize(outer);
  }

  void add_test(const Expr& test) {
    if (test->op != Op::And) return tests_.push_back(test);
    for (const Expr& part : test->operands) add_test(part);
  }

  /// `expr` without the loop's names. Null if it depends on what a thread holds.
  Expr spelled_out(const Expr& expr, int64_t& budget) const {
    if (--budget < 0 || (expr->op == Op::Load && expr->buffer->scope == Scope::Local)) return {};
    if (const auto name = names_.find(expr.get()); name != names_.end())
      return name->second ? spelled_out(name->second, budget) : Expr();
    Exprs operands;
    for (const Expr& operand : expr->operands) {
      if (!operands.emplace_back(spelled_out(operand, budget))) return {};
    }
    return with_operands(expr, std::move(operands));
  }

  Expr spelled_out(const Expr& expr) const {
    int64_t budget = kLargestFollowedName;
    return spelled_out(expr, budget);
  }

  bool varies(const Expr& expr) const {
    return std::ranges::any_of(axes_, [&](const Expr& axis) { return uses(expr, axis); });
  }

  /// `expr` as a function of the axes alone. Sizes get a large value, so that rows of that length stay apart.
  Expr sampled(const Expr& expr) const {
    if (is_float(expr->type) || expr->op == Op::Load || expr->op == Op::Call) return number(0, expr->type);
    if (expr->op == Op::Variable) return varies(expr) ? expr : integer(kMostSampledPoints + 3, expr->type);
    Exprs operands;
    for (const Expr& operand : expr->operands) operands.push_back(sampled(operand));
    return with_operands(expr, std::move(operands));
  }

  /// Whether two sampled iterations pass the tests and agree on all `coordinates`.
  bool two_agree(Exprs coordinates) const {
    Shape shape;
    for (const Expr& extent : loop_.extents) shape.push_back(extent.constant().value_or(kSampledExtent));
    while (volume(shape) > kMostSampledPoints) *std::ranges::max_element(shape) /= 2;
    const auto count = static_cast<size_t>(volume(shape));
    const std::vector<Column> columns = all_points(axes_, shape);
    Expr passes = boolean(true);
    for (const Expr& written : tests_) {
      const Expr test = spelled_out(written);
      if (test && evaluate(test, all_points(axes_, Shape(shape.size(), 1)), 1)) {
        passes = both(passes, test);
      } else if (test && test->op == Op::Equal && is_integer(test->operands[0]->type)) {
        coordinates.push_back(test->operands[0] - test->operands[1]);
      }
    }
    std::vector<Shape> keys(count);
    for (const Expr& coordinate : coordinates) {
      const auto values = evaluate(sampled(coordinate), columns, count);
      if (!values) return false;
      for (size_t point = 0; point < count; ++point) keys[point].push_back((*values)[point]);
    }
    const Shape runs = evaluate(passes, columns, count).value_or(Shape(count, 1));
    std::set<Shape> seen;
    for (size_t point = 0; point < count; ++point) {
      if (runs[point] != 0 && !seen.insert(keys[point]).second) return true;
    }
    return false;
  }

  /// Whether a store at an index from memory is taken to meet another, as in a histogram: there are more iterations
  /// than elements, or an atomic on a tile can stand for it at little cost.
  bool may_repeat_index(const Store& store) const {
    const Buffer& buffer = store.to.buffer;
    const auto shape = constant_extents(loop_);
    const bool is_crowded =
        shape && tests_.empty() && element_count(buffer).constant().value_or(INT64_MAX) < volume(*shape);
    return is_crowded || (buffer->scope == Scope::Shared && bits_of(buffer->type) == 32 && as_update(store));
  }

  void examine(const Store& store) {
    const Element& element = store.to;
    Exprs coordinates;
    for (const Expr& index : element.indices) {
      if (!coordinates.emplace_back(spelled_out(index))) return;
    }
    std::set<size_t> loose;
    Exprs gathered;
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      const auto pins = [&](const Expr& index) {
        return uses(index, axes_[axis]) && !varies(Facts().simplify(index - axes_[axis]));
      };
      if (!loop_.extents[axis].is(1) && std::ranges::none_of(coordinates, pins)) loose.insert(axis);
      for (const Expr& index : coordinates) {
        walk_loads(index, [&](const Expr& node) {
          if (uses(node, axes_[axis])) gathered.push_back(axes_[axis]);
        });
      }
    }
    if (!may_repeat_index(store)) coordinates.insert(coordinates.end(), gathered.begin(), gathered.end());
    if (loose.empty() || !two_agree(coordinates)) return;
    found.buffers.insert(root(element.buffer));
    found.axes.merge(loose);
  }

  const Parallel& loop_;
  Exprs axes_;
  std::set<Expr, ExprOrder> loads_;
  std::map<const ExprNode*, Expr> names_;
  Exprs tests_;
};

}  // namespace

Collisions collisions_in(const Parallel& loop) { return CollisionFinder(loop).found; }

}  // namespace tegula
