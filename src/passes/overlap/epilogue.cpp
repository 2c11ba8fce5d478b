#include "passes/overlap/epilogue.h"

#include <algorithm>

#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "analysis/liveness.h"
#include "ir/loops.h"
#include "passes/shared/in_place_calls.h"

namespace tegula {
namespace {

/// Whether `steps` only compute, from this one element and from tensors that are not among the `changing` ones.
bool works_on(const Stmt& steps, const Element& sum, const Effects& changing) {
  bool fits = !any_of(steps, [](const Stmt& stmt) { return !stmt.is<Block, Let, Store, If, Assume>(); });
  rewrite_elements(steps, [&](const Element& element) {
    fits = fits &&
           (element.buffer == sum.buffer ? same(element.indices, sum.indices)
                                         : element.buffer->scope == Scope::Global &&
                                               !root(element.buffer)->at_address && !changing.clobbers(element.buffer));
    return element;
  });
  return fits;
}

/// Whether no two of the values that a store sends come from the same element of the sums.
bool takes_each_once(const StagedStore& store, const Element& sum) {
  const Parallel& loop = *store.compute.as<Parallel>();
  Exprs axes(loop.axes.begin(), loop.axes.end());
  Shape extents = loop.layout.value().shape();
  axes.push_back(store.box);
  extents.push_back(store.boxes);
  auto places =
      evaluate(row_major(sum.indices, constant_shape(sum.buffer)), all_points(axes, extents), volume(extents));
  if (!places) return false;
  std::ranges::sort(*places);
  return std::ranges::adjacent_find(*places) == places->end();
}

}  // namespace

const Store& staging_store(const StagedStore& store) {
  const Stmts body = statements_of(store.compute.as<Parallel>()->body);
  return *std::ranges::find_if(body, [&](const Stmt& stmt) {
            return stmt.is<Store>() && stmt.as<Store>()->to.buffer == store.staging;
          })->as<Store>();
}

std::optional<Epilogue> find_epilogue(const Stmts& body, const Launch& launch, const Context& context) {
  const StagedStore& store = *body.back().as<StagedStore>();
  Stmts steps = statements_of(store.compute.as<Parallel>()->body);
  const Store& staged = staging_store(store);
  std::optional<Element> sum;
  rewrite_elements(store.compute, [&](const Element& element) {
    if (element.buffer->scope == Scope::Fragment) sum = element;
    return element;
  });
  if (!sum || sum->buffer->base || sum->indices.size() != 2 || steps.back().as<Store>() != &staged ||
      std::ranges::any_of(sum->indices, [&](const Expr& index) { return uses_definitions_of(index, block(steps)); })) {
    return std::nullopt;
  }
  const DType type = sum->buffer->type;
  const Expr& value =
      staged.value->type != type && staged.value->op == Op::Cast ? staged.value->operands[0] : staged.value;
  if (value->type != type) return std::nullopt;
  steps.back() = same(value, load(*sum)) ? Stmt() : assign(*sum, value, steps.back().where());

  Effects changing = effects_of(launch.body);
  changing.writes.merge(overwritten_inputs(changing, context));
  if (!works_on(block(steps), *sum, changing)) return std::nullopt;
  size_t first = body.size() - 1;
  for (; first > 0; --first) {
    const auto* loop = body[first - 1].as<Parallel>();
    if (!loop || loop->layout != sum->buffer->layout || loop->layout.value().is_replicated() ||
        !works_on(loop->body, {sum->buffer, {loop->axes.begin(), loop->axes.end()}}, changing)) {
      break;
    }
    steps.insert(steps.begin(), duplicate(substitute(
                                    loop->body, {{loop->axes[0], sum->indices[0]}, {loop->axes[1], sum->indices[1]}})));
  }
  if (!block(steps) || !takes_each_once(store, *sum)) return std::nullopt;
  return Epilogue{first, *sum, block(steps)};
}

}  // namespace tegula
