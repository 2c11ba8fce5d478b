#include "analysis/overruns.h"

#include <algorithm>

#include "ir/visit.h"

namespace tegula {
namespace {

/// Past this many reads behind one name, they count as used where it is bound.
constexpr size_t kMostWaiting = 32;

Region region_at(const Element& element) { return {element.buffer, element.indices, Shape(element.indices.size(), 1)}; }

void add_unproved(const Region& region, Overrun access, const Facts& facts, std::vector<Overrun>& found) {
  if (region.buffer->scope == Scope::Global) return;
  access.region = region;
  for (access.axis = 0; access.axis < region.starts.size(); ++access.axis) {
    const Interval range = facts.bounds(access.start());
    const int64_t last = region.buffer->shape[access.axis]->integer - region.extents[access.axis];
    if ((range.least < 0 || range.most > last) && !facts.prove(access.is_inside())) found.push_back(access);
  }
}

}  // namespace

Expr Overrun::is_inside() const {
  return both(start() >= 0, start() <= region.buffer->shape[axis] - region.extents[axis]);
}

void OverrunFinder::follow(const Expr& expr, const Overrun& context, const Facts& facts,
                           std::vector<Overrun>& found) const {
  if (const auto behind = waiting_.find(expr.get()); behind != waiting_.end()) {
    for (Overrun read : behind->second) {
      read.matters = both(both(read.matters, context.evaluated), context.matters);
      found.push_back(read);
    }
  }
  if (!expr->reads_memory && waiting_.empty()) return;
  const Exprs& operands = expr->operands;
  for (size_t index = 0; index < operands.size(); ++index) {
    if (!is_lazy(expr->op)) {
      follow(operands[index], context, facts, found);
      continue;
    }
    Overrun inner = context;
    const Expr guard = guard_of_operand(expr->op, operands[0], index);
    if (guard) inner.evaluated = both(inner.evaluated, guard);
    // In `s[j] > 0 and j < n`, the second test masks the first.
    if (index == 0 && expr->op != Op::Select && !operands[1]->reads_memory)
      inner.matters = both(inner.matters, guard_of_operand(expr->op, operands[1], 1));
    follow(operands[index], inner, guard ? facts.assuming(guard) : facts, found);
  }
  if (expr->op != Op::Load) return;
  Overrun read = context;
  read.load = expr;
  add_unproved(region_at(element_of(expr)), read, facts, found);
}

OverrunFinder::Found OverrunFinder::in(const Stmt& stmt, const Facts& facts) {
  Found found;
  if (stmt.is<Block>()) return found;
  const Overrun always{.where = stmt.where(), .evaluated = boolean(true), .matters = boolean(true)};
  if (const auto* store = stmt.as<Store>(); store && store->to.buffer->scope == Scope::Global) {
    for (const Expr& index : store->to.indices) follow(index, always, facts, found.used);
    Overrun unless_dropped = always;
    if (const Expr inside = is_inside(store->to); !inside->reads_memory) unless_dropped.matters = inside;
    follow(store->value, unless_dropped, facts, found.used);
    return found;
  }
  visit_fields(stmt, {.expr = [&](const Expr& expr) { follow(expr, always, facts, found.used); }});
  if (const auto* let = stmt.as<Let>(); let && found.used.size() <= kMostWaiting) {
    std::erase_if(found.used, [&](const Overrun& read) {
      // Memory may change before the name is used.
      if (read.start()->reads_memory || read.evaluated->reads_memory || read.matters->reads_memory) return false;
      waiting_[let->variable.get()].push_back(read);
      found.named.push_back(read);
      return true;
    });
  }
  if (stmt.is<Let, If, For, While, Parallel, Team, Foreign>()) return found;
  map_fields(stmt, {.element =
                        [&](const Element& element) {
                          if (!element.placed) add_unproved(region_at(element), always, facts, found.used);
                          return element;
                        },
                    .region =
                        [&](const Region& region) {
                          add_unproved(region, always, facts, found.used);
                          return region;
                        }});
  return found;
}

Stmt with_guarded_loads(const Stmt& stmt, const std::vector<Overrun>& reads) {
  std::map<Expr, std::set<size_t>, ExprOrder> axes;
  for (const Overrun& read : reads) axes[read.load].insert(read.axis);
  const std::function<Expr(const Expr&)> guard = [&](const Expr& expr) {
    if (!expr->reads_memory) return expr;
    Exprs operands;
    for (const Expr& operand : expr->operands) operands.push_back(guard(operand));
    Expr rebuilt = with_operands(expr, operands);
    const auto found = axes.find(expr);
    if (found == axes.end()) return rebuilt;
    Expr inside = boolean(true);
    for (const size_t axis : found->second)
      inside = both(inside, Overrun{region_at(element_of(rebuilt)), axis}.is_inside());
    return select(inside, rebuilt, number(0, expr->type));
  };
  return axes.empty() ? stmt : rewrite(stmt, [&](const Stmt& inner) { return map_fields(inner, {.expr = guard}); });
}

}  // namespace tegula
