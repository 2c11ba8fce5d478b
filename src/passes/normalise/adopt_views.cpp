// Gives a shared tile the shape and type of its view, where the tile itself is only loaded and the view only read.
//
//   copy(Bytes[page, 0 : 8192], raw);  gemm(view(raw, (64, 128), float8), ...)
//   =>  parallel i, j: keys[i, j] = view(Bytes, float8)[page, i * 128 + j];  gemm(keys, ...)
//
// A tile that is seen in two ways can be neither swizzled nor a ring. This moves the second way to the tensor.
#include <algorithm>

#include "analysis/address.h"
#include "analysis/effects.h"
#include "ir/loops.h"
#include "passes/normalise/normalise.h"

namespace tegula {
namespace {

/// Whether this copy fills a whole tile with a tensor's own bytes, in runs that are whole elements of `type`.
bool can_load_as(const Copy& copy, DType type, const Facts& facts) {
  const Buffer& tensor = copy.from.buffer;
  if (tensor->scope != Scope::Global || tensor->base || tensor->outside || tensor->at_address || copy.layout ||
      tensor->type != copy.to.buffer->type || !copy.to.is_whole() ||
      std::min(bits_of(type), bits_of(tensor->type)) < 8) {
    return false;
  }
  if (type == tensor->type) return true;
  const int64_t run = ceil_divide(bytes_of(type), bytes_of(tensor->type));
  return tensor->strides.empty() && bytes_of(type) >= bytes_of(tensor->type) && type != DType::Bool &&
         type != DType::Float8E8M0 &&  // Its bytes outside the tensor are zeros, which is not its number zero.
         base_alignment(tensor) >= bytes_of(type) && copy.from.extents.back() % run == 0 &&
         facts.divisible(copy.from.starts.back(), run) && facts.divisible(tensor->shape.back(), run);
}

Stmt load_as(const Stmt& stmt, const Buffer& tile) {
  Region from = stmt.as<Copy>()->from;
  if (const Buffer tensor = from.buffer; tensor->type != tile->type) {
    const int run = bytes_of(tile->type) / bytes_of(tensor->type);
    BufferNode view{.name = tensor->name,
                    .type = tile->type,
                    .shape = tensor->shape,
                    .where = tensor->where,
                    .base = tensor,
                    .alignment = tensor->alignment};
    view.shape.back() = view.shape.back() / run;
    from.buffer = make_buffer(std::move(view));
    from.starts.back() = from.starts.back() / run;
    from.extents.back() /= run;
  }
  const Shape shape = constant_shape(tile);
  const auto element = [&](const Exprs& at) {
    return assign({tile, at}, load(from.at(unravel(row_major(at, shape), from.squeezed()))), stmt.where());
  };
  return parallel(shape, element, stmt.where());
}

}  // namespace

Launch adopt_views(Launch launch, const Context& context) {
  BufferMap view_of;
  walk(launch.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->base && access.buffer->scope == Scope::Shared) view_of[root(access.buffer)] = access.buffer;
    }
  });
  if (view_of.empty()) return launch;
  walk(launch.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      const auto found = view_of.find(root(access.buffer));
      if (found == view_of.end()) continue;
      const auto& [tile, view] = *found;
      const bool loads = stmt.is<Copy>() && access.buffer == tile && access.kind == Access::Kind::Write;
      const bool reads = access.buffer == view && access.kind == Access::Kind::Read && !stmt.is<Foreign, BulkCopy>();
      if (tile->order || tile->narrowed || storage_bytes(view) != storage_bytes(tile) || !(loads || reads))
        view_of.erase(found);
    }
  });
  context.rewrite(launch, [&](const Stmt& stmt, const Site& site) {
    const auto* copy = stmt.as<Copy>();
    const auto found = copy ? view_of.find(copy->to.buffer) : view_of.end();
    if (found != view_of.end() && !can_load_as(*copy, found->second->type, site.facts)) view_of.erase(found);
    return stmt;
  });
  BufferMap adopted;
  for (const auto& [tile, view] : view_of) {
    adopted[view] = changed(tile, [&seen = *view](BufferNode& node) {
      std::tie(node.name, node.type, node.shape) = std::tie(seen.name, seen.type, seen.shape);
    });
  }
  launch.body = rewrite_each<Copy>(launch.body, [&](const Copy& copy, const Stmt& stmt) {
    const auto found = view_of.find(copy.to.buffer);
    return found == view_of.end() ? stmt : load_as(stmt, adopted.at(found->second));
  });
  launch.body = replace_buffers(launch.body, adopted);
  return launch;
}

}  // namespace tegula
