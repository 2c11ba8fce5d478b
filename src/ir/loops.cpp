#include "ir/loops.h"

#include "ir/visit.h"

namespace tegula {

Stmt parallel(const Shape& shape, const std::function<Stmt(const Exprs&)>& body, const SourceLocation& where) {
  Parallel loop;
  for (const int64_t extent : shape.empty() ? Shape{1} : shape) {
    loop.axes.emplace_back(text("i{}", loop.axes.size()));
    loop.extents.emplace_back(extent);
  }
  loop.body = body(Exprs(loop.axes.begin(), loop.axes.begin() + std::ssize(shape)));
  return {std::move(loop), where};
}

Stmt repeat(const std::string& name, const Expr& extent, const std::function<Stmt(const Expr&)>& body, int unroll) {
  if (extent.is(1)) return body(integer(0, extent->type));
  const Var variable(name, extent->type);
  const Stmt inner = body(variable);
  if (!inner) return {};
  return {For{.variable = variable, .extent = extent, .body = inner, .unroll = unroll}, inner.where()};
}

Stmt assign(const Element& to, const Expr& value, const SourceLocation& where) {
  return {Store{to, cast(to.buffer->type, value)}, where};
}

Stmt copy_whole(const Buffer& from, const Buffer& to, const SourceLocation& where) {
  return {Copy{.from = Region::whole(from), .to = Region::whole(to)}, where};
}

std::optional<Copy> copy_of(const Stmt& stmt) {
  if (const auto* bulk = stmt.as<BulkCopy>()) return bulk->plain();
  return stmt.is<Copy>() ? std::optional(*stmt.as<Copy>()) : std::nullopt;
}

Stmt as_parallel(const Stmt& stmt) {
  const SourceLocation& where = stmt.where();
  if (const auto* fill = stmt.as<Fill>()) {
    const auto body = [&](const Exprs& at) { return assign(fill->to.at(at), fill->value, where); };
    return parallel(fill->to.squeezed(), body, where);
  }
  const Copy copy = copy_of(stmt).value();
  const auto body = [&](const Exprs& at) { return assign(copy.to.at(at), load(copy.from.at(at)), where); };
  Parallel loop = *parallel(copy.to.squeezed(), body, where).as<Parallel>();
  loop.layout = copy.layout;
  loop.annotated = copy.layout.has_value();
  loop.coalesced_width = copy.coalesced_width;
  return {std::move(loop), where};
}

std::optional<Shape> constant_extents(const Parallel& loop) {
  Shape shape;
  for (const Expr& extent : loop.extents) {
    if (extent->op != Op::Integer) return std::nullopt;
    shape.push_back(extent->integer);
  }
  return shape;
}

}  // namespace tegula
