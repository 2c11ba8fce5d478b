#include "builder/annotations.h"

#include <algorithm>

#include "analysis/evaluate.h"
#include "builder/scalars.h"
#include "ir/loops.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

Expr offset_at(const IndexMap& map, const Exprs& index) {
  Substitution substitution;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    substitution.emplace_back(map.axes[axis], cast(DType::Int32, index[axis]));
  }
  return substitute(map.offset, substitution);
}

bool same_order(const IndexMap& a, const IndexMap& b, const Shape& shape) {
  const Exprs axes(a.axes.begin(), a.axes.end());
  const Expr other = offset_at(b, axes);
  if (same(a.offset, other)) return true;
  if (volume(shape) > 1 << 22) return false;
  const std::vector<Column> points = all_points(axes, shape);
  return evaluate(a.offset, points, volume(shape)) == evaluate(other, points, volume(shape));
}

Error two_layouts(const Builder& builder, const Buffer& buffer) {
  return {builder.where, "`{}` already has a different layout", buffer->name};
}

/// Whether its elements are not those that a layout of its storage would place.
bool is_regrouped(const Buffer& buffer) {
  const bool on_chip = buffer->scope != Scope::Global;
  return bits_of(buffer->type) < 8 || (on_chip && bits_of(buffer->type) != bits_of(root(buffer)->type));
}

/// The buffer whose layout an annotation of `operand` sets.
Buffer annotated_buffer(Builder& builder, const Operand& operand) {
  builder.launch("T.annotate_layout");
  Buffer buffer = whole_buffer(builder, operand, "T.annotate_layout");
  if (buffer->scope != Scope::Shared && is_regrouped(buffer)) {
    throw UnsupportedError(builder.where, "`{}` is packed or a view of another width, so it cannot take a layout",
                           buffer->name);
  }
  return buffer;
}

Buffer annotated_tensor(Builder& builder, const Operand& operand, std::string_view operation) {
  const Buffer buffer = whole_buffer(builder, operand, operation);
  if (buffer->scope != Scope::Global) {
    throw Error(builder.where, "{} takes global tensors, but `{}` is not one", operation, buffer->name);
  }
  return root(buffer);
}

void annotate_global(Builder& builder, const Buffer& tensor, const MemoryLayout& layout) {
  const bool constant = std::ranges::all_of(tensor->shape, [](const Expr& size) { return size.constant() > 0; });
  if (!constant || !tensor->strides.empty()) {
    throw UnsupportedError(builder.where, "a layout needs a dense tensor of constant shape, which `{}` is not",
                           tensor->name);
  }
  const Shape shape = constant_shape(tensor);
  check_cover(layout.shape, shape, text("the layout of `{}`", tensor->name), builder.where);
  const IndexMap map = layout.flattened();
  if (map.size > volume(shape)) {
    throw Error(builder.where, "the layout spreads `{}` over {} places, but the tensor has {}", tensor->name, map.size,
                volume(shape));
  }
  const auto [entry, fresh] = builder.notes.global_layouts.try_emplace(tensor, map);
  if (!fresh && !same_order(entry->second, map, shape)) throw two_layouts(builder, tensor);
}

}  // namespace

void annotate_threads(Builder& builder, const Operand& operand, const ThreadLayout& layout) {
  const Buffer buffer = annotated_buffer(builder, operand);
  if (buffer->scope == Scope::Local) return;  // Each thread has all of it, whatever the layout says.
  if (buffer->scope != Scope::Fragment) {
    throw Error(builder.where, "a T.Fragment is for a fragment, but `{}` is not one", buffer->name)
        .hint("use T.Layout");
  }
  Layout fitted = layout.fitted(constant_shape(buffer), static_cast<int>(builder.top().threads.size()),
                                text("the layout of `{}`", buffer->name), builder.where);
  if (buffer->base)
    fitted = Layout::fit(constant_shape(buffer->base), static_cast<int>(fitted.slots()), fitted.table());
  std::optional<Layout>& known = builder.notes.change(root(buffer)).layout;
  if (known && *known != fitted) throw two_layouts(builder, buffer);
  known = fitted;
}

void annotate_memory(Builder& builder, const Operand& operand, const MemoryLayout& layout) {
  const Buffer buffer = annotated_buffer(builder, operand);
  if (buffer->scope == Scope::Global) return annotate_global(builder, buffer, layout);
  if (buffer->scope != Scope::Shared) {
    throw Error(builder.where, "a T.Layout is for shared or global memory, but `{}` is in registers", buffer->name)
        .hint("a fragment takes a T.Fragment");
  }
  check_cover(layout.shape, constant_shape(buffer), text("the layout of `{}`", buffer->name), builder.where);
  if (is_regrouped(buffer)) return;  // Where a shared element lies changes no result.
  IndexMap map = layout.flattened();
  if (map.size > INT32_MAX / 64) {
    throw Error(builder.where, "the layout spreads `{}` over {} places, more than any device has", buffer->name,
                map.size);
  }
  const Shape shape = constant_shape(root(buffer));
  if (buffer->base) {
    std::vector<Var> axes;
    for (size_t axis = 0; axis < shape.size(); ++axis) axes.emplace_back(text("i{}", axis));
    map = {axes, offset_at(map, unravel(row_major({axes.begin(), axes.end()}, shape), constant_shape(buffer))),
           map.size};
  }
  std::optional<IndexMap>& known = builder.notes.change(root(buffer)).order;
  if (known && !same_order(*known, map, shape)) throw two_layouts(builder, buffer);
  known = map;
}

void annotate_safe_value(Builder& builder, const Operand& operand, const Expr& value) {
  const Buffer tensor = annotated_tensor(builder, operand, "T.annotate_safe_value");
  if (tensor->type != operand.buffer->type || bits_of(tensor->type) < 8) {
    throw UnsupportedError(builder.where, "`{}` is packed or a view of another type, so it cannot take a safe value",
                           operand.name());
  }
  const Expr constant = convert(value, tensor->type);
  bool is_constant = !constant->reads_memory;
  walk(constant, [&](const Expr& part) { is_constant &= part->op != Op::Variable; });
  if (!is_constant) {
    throw UnsupportedError(builder.where, "the safe value of `{}` must be a constant, not `{}`", operand.name(),
                           to_string(value));
  }
  Expr& known = builder.notes.change(tensor).outside;
  if (known && !same(known, constant)) {
    throw UnsupportedError(builder.where, "`{}` already has the safe value {}", operand.name(), to_string(known));
  }
  known = constant;
}

void annotate_overlap(Builder& builder, const Operand& operand) {
  builder.notes.change(annotated_tensor(builder, operand, "T.annotate_restrict_buffers")).may_overlap = true;
}

void use_swizzle(Builder& builder, int panel, std::string_view order, bool enable) {
  Launch& launch = builder.launch("T.use_swizzle");
  if (order != "row" && order != "column" && order != "mlx") {
    throw Error(builder.where, R"(the order of T.use_swizzle is "row", "column" or "mlx", not "{}")", order);
  }
  if (!enable) return;
  if (panel < 1) throw Error(builder.where, "panel_size must be positive, not {}", panel);
  if (order != "mlx") {
    launch.order = {panel, order == "column"};
  } else if (!is_power_of_two(panel)) {
    throw Error(builder.where, R"(panel_size must be a power of two in the order "mlx", not {})", panel);
  }
}

Stmt apply_global_layouts(const Stmt& body, const Notes::ByBuffer<IndexMap>& layouts) {
  if (layouts.empty()) return body;
  const Stmt looped = rewrite(body, [&](const Stmt& stmt) {
    Buffer moved;
    map_fields(stmt, {.region = [&](const Region& region) {
                 if (layouts.contains(region.buffer)) moved = region.buffer;
                 return region;
               }});
    if (!moved) return stmt;
    if (stmt.is<Copy, Fill>()) return as_parallel(stmt);
    throw UnsupportedError(stmt.where(), "this operation cannot work on `{}`, a global tensor with a layout",
                           moved->name)
        .hint("move the tile with T.copy");
  });
  BufferMap flat;
  for (const auto& [tensor, map] : layouts) flat[tensor] = flat_view(tensor, tensor->type, element_count(tensor));
  return rewrite_elements(looped, [&](const Element& element) -> Element {
    const auto layout = layouts.find(element.buffer);
    if (layout == layouts.end()) return element;
    return {flat[element.buffer], {select(is_inside(element), offset_at(layout->second, element.indices), -1)}};
  });
}

}  // namespace tegula::builder
