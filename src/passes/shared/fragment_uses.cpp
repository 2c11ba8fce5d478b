#include "passes/shared/fragment_uses.h"

#include <algorithm>

#include "ir/visit.h"

namespace tegula {
namespace {

/// A read whose index on one axis is a counter of unknown extent is taken to run along the whole of that axis.
std::vector<Counter> with_extents(std::vector<Counter> counters, const Element& element, FragmentUse::Kind kind) {
  for (Counter& counter : counters) {
    const auto index = std::ranges::find(element.indices, counter.variable.get(), &Expr::get);
    if (counter.extent == 0 && kind == FragmentUse::Kind::Read && index != element.indices.end())
      counter.extent = constant_shape(element.buffer)[index - element.indices.begin()];
  }
  std::erase_if(counters, [](const Counter& counter) { return counter.extent == 0; });
  return counters;
}

}  // namespace

std::vector<Counter> counters_of(const Stmts& loops) {
  std::vector<Counter> counters;
  for (const Stmt& stmt : loops) {
    const auto* loop = stmt.as<For>();
    if (loop && loop->extent.constant() > 0) counters.push_back({loop->variable, loop->extent->integer});
    if (loop && !loop->extent.constant() && loop->unroll == For::kUnrollFully) counters.push_back({loop->variable, 0});
  }
  return counters;
}

Stmt map_fragment_uses(const Stmt& body, const std::vector<Var>& axes, const std::vector<Counter>& counters,
                       const std::function<Element(const FragmentUse&)>& change) {
  std::vector<Counter> inside = counters;
  for (const Counter& own : counters_of({body})) inside.push_back(own);
  const auto use = [&](const Element& element, FragmentUse::Kind kind) {
    if (element.placed || element.buffer->scope != Scope::Fragment) return element;
    return change({kind, FragmentAccess::of(axes, element, with_extents(counters, element, kind))});
  };
  const auto in_load = [&](const Expr& node) {
    const bool reads_fragment = node->op == Op::Load && node->buffer->scope == Scope::Fragment;
    return reads_fragment ? load(use(element_of(node), FragmentUse::Kind::Read)) : node;
  };
  const auto kind = body.is<Update>() ? FragmentUse::Kind::Update : FragmentUse::Kind::Write;
  return map_fields(body, {.stmt = [&](const Stmt& inner) { return map_fragment_uses(inner, axes, inside, change); },
                           .expr = [&](const Expr& expr) { return expr->reads_memory ? rewrite(expr, in_load) : expr; },
                           .element = [&](const Element& element) { return use(element, kind); }});
}

}  // namespace tegula
