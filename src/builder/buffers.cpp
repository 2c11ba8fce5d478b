#include "builder/buffers.h"

#include <algorithm>

#include "analysis/spans.h"
#include "builder/reducers.h"
#include "builder/scalars.h"
#include "builder/threads.h"
#include "builder/views.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

constexpr int64_t kLargestAllocation = int64_t{64} << 20;

std::string_view noun_for(Scope scope) {
  if (scope == Scope::Shared) return "shared buffer";
  return scope == Scope::Fragment ? "fragment" : "local buffer";
}

Exprs checked_sizes(const std::string& name, const Exprs& sizes, const SourceLocation& where) {
  Exprs result;
  for (const Expr& size : sizes) {
    result.push_back(as_index(size, text("each size of `{}`", name), where));
    if (result.back().constant().value_or(0) < 0) {
      throw Error(where, "`{}` cannot have the negative size {}", name, to_string(size));
    }
  }
  return result;
}

Shape tile_shape(Builder& builder, const std::string& name, Scope scope, const Exprs& extents) {
  Shape shape;
  for (const Expr& extent : checked_sizes(name, extents, builder.where)) {
    const auto value = builder.facts().simplify(extent).constant();
    if (!value) {
      const std::string problem = text("the {} `{}` needs a constant shape, but `{}` is known only at run time",
                                       noun_for(scope), name, to_string(extent));
      const char* advice = "work through it in tiles of a fixed size";
      if (scope == Scope::Shared) throw UnsupportedError(builder.where, "{}", problem).hint(advice);
      throw Error(builder.where, "{}", problem).hint(advice);
    }
    if (*value < 0) throw Error(builder.where, "`{}` cannot have the negative size {}", name, *value);
    shape.push_back(*value);
  }
  return shape.empty() ? Shape{1} : shape;
}

/// A call checks the sizes and strides that are not constants, since it is given whole bytes.
void check_packed_strides(const BufferNode& tensor) {
  const auto is_odd = [](const Expr& size) { return size.constant().value_or(0) % 2 != 0; };
  const Exprs& strides = tensor.strides;
  if (strides.back().is(1) && !is_odd(tensor.shape.back()) && std::none_of(strides.begin(), strides.end() - 1, is_odd))
    return;
  throw Error(tensor.where, "`{}` of shape {} has the strides {}, but rows of {} must be whole, consecutive bytes",
              tensor.name, describe(tensor.shape), describe(strides), name_of(tensor.type))
      .hint("make the last stride 1, and the other strides and the last extent even");
}

/// Whether `position` is negative on a grid of any size, so that a block's box does not depend on the number of blocks.
bool is_negative_on_any_grid(const Builder* builder, const Expr& position) {
  if (!is_negative(builder, position)) return false;
  if (!builder || !builder->in_launch()) return true;
  Facts facts = builder->facts();
  Substitution unbounded;
  for (const Var& block : builder->blocks()) {
    unbounded.emplace_back(block, Var(block->name));
    facts = facts.assuming(unbounded.back().second >= 0);
  }
  return facts.bounds(substitute(position, unbounded)).most < 0;
}

void note_use(Builder& builder, const Buffer& buffer) {
  const auto view = builder.notes.views.find(buffer);
  if (view != builder.notes.views.end()) builder.emit(builder.require(view->second));
}

}  // namespace

Operand Operand::whole(const Buffer& buffer) { return {buffer, Exprs(buffer->shape.size(), 0), buffer->shape, true}; }

bool Operand::is_point() const { return shape().empty(); }

Exprs Operand::shape() const {
  Exprs sliced = extents;
  std::erase_if(sliced, [](const Expr& extent) { return !extent; });
  return sliced;
}

Exprs Operand::box() const {
  Exprs all = extents;
  std::ranges::replace_if(
      all, [](const Expr& extent) { return !extent; }, Expr(1));
  return all;
}

Buffer make_tensor(const std::string& name, DType type, const Exprs& shape, const Exprs& strides,
                   const SourceLocation& where) {
  if (shape.empty() && strides.empty()) return make_tensor(name, type, {1}, {}, where);
  if (!strides.empty() && strides.size() != shape.size()) {
    throw Error(where, "`{}` has {} axes but {} strides", name, shape.size(), strides.size());
  }
  BufferNode node{.name = name,
                  .type = type,
                  .shape = checked_sizes(name, shape, where),
                  .strides = checked_sizes(name, strides, where),
                  .where = where};
  if (!strides.empty() && bits_of(type) < 8) check_packed_strides(node);
  Shape known{bytes_of(type)};
  for (const Expr& extent : node.shape) known.push_back(extent.constant().value_or(1));
  if (volume(known) > INT64_MAX / 16) throw Error(where, "no memory holds `{}` of shape {}", name, describe(shape));
  return make_buffer(std::move(node));
}

Buffer place_tensor(Builder& builder, const Buffer& tensor, const Expr& address) {
  if (!is_integer(address->type) || bits_of(address->type) != 64) {
    throw Error(builder.where, "T.make_tensor needs a T.ptr, but `{}` is a {}", to_string(address),
                name_of(address->type));
  }
  BufferNode node = *tensor;
  node.at_address = true;
  for (Expr& extent : node.shape) extent = builder.snapshot("extent", extent);
  for (Expr& stride : node.strides) stride = builder.snapshot("stride", stride);
  Buffer placed = make_buffer(std::move(node));
  // No call can check a size that the kernel reads, so its type tells how large it may be.
  const auto is_wide = [](const Expr& size) { return !size.constant() && bits_of(size->type) == 64; };
  if (span_of(placed).constant() > kSmallSpan || std::ranges::any_of(placed->shape, is_wide))
    builder.note_huge_tensor();
  builder.emit({Allocate{placed, cast(DType::UInt64, address)}, builder.where});
  return placed;
}

Buffer allocate(Builder& builder, const std::string& name, DType type, Scope scope, const Exprs& extents) {
  const Shape shape = tile_shape(builder, name, scope, extents);
  if (volume(shape) > kLargestAllocation / bytes_of(carrier(type))) {
    throw Error(builder.where, "the {} `{}` of shape {} and type {} is larger than the limit of {} MiB",
                noun_for(scope), name, describe(shape), name_of(type), kLargestAllocation >> 20)
        .hint("work through it in smaller tiles, or use T.alloc_global");
  }
  BufferNode node{.name = name,
                  .type = carrier(type),
                  .scope = scope,
                  .shape = {shape.begin(), shape.end()},
                  .where = builder.where};
  if (node.type != type) node.narrowed = type;
  node.loops_around = static_cast<int>(std::ranges::count(builder.frames(), Frame::Kind::Loop, &Frame::kind));
  Buffer buffer = make_buffer(std::move(node));
  builder.top().buffers.insert(buffer);
  if (scope == Scope::Local && volume(shape) > 0) builder.emit({Allocate{buffer}, builder.where});
  return buffer;
}

Element scratch(Builder& builder, const std::string& name, DType type) {
  return {allocate(builder, name, type, Scope::Local, {1}), {0}};
}

DType declared_type(const Buffer& buffer) { return root(buffer)->narrowed.value_or(buffer->type); }

Buffer make_view(Builder& builder, const std::string& name, const Operand& source, const Exprs& shape, DType type) {
  const Buffer viewed = whole_buffer(builder, source, "a view");
  const Buffer& base = root(viewed);
  const DType old_type = declared_type(viewed);
  if (!base->strides.empty()) throw Error(builder.where, "`{}` has strides, so it cannot be viewed", base->name);
  if (!base->arrivals.empty()) throw Error(builder.where, "the barrier `{}` cannot be viewed", base->name);
  if (old_type != viewed->type && type != old_type) {
    throw UnsupportedError(builder.where, "the {} tile `{}` cannot be viewed as {}", name_of(old_type), viewed->name,
                           name_of(type))
        .hint("allocate it as uint8 and view that");
  }
  BufferNode node{.name = name,
                  .type = old_type == type ? viewed->type : type,
                  .scope = base->scope,
                  .shape = checked_sizes(name, shape, builder.where),
                  .where = builder.where,
                  .base = base};
  if (base->scope != Scope::Global) {
    const Shape constant = tile_shape(builder, name, base->scope, shape);
    node.shape.assign(constant.begin(), constant.end());
  }
  for (Expr& extent : node.shape) extent = builder.snapshot("extent", extent);
  const Buffer view = make_buffer(std::move(node));
  const Expr fits = shape.empty() && base->scope == Scope::Global ? boolean(false) : fits_base(view);
  if (fits.is(1)) return view;
  const std::string problem =
      text("the view `{}` of shape {} and type {} differs in size from `{}`, of shape {} and type {}", name,
           describe(shape), name_of(type), viewed->name, describe(viewed->shape), name_of(old_type));
  if (fits.is(0)) throw Error(builder.where, "{}", problem);
  if (builder.is_known_at_call(fits)) {
    builder.notes.views[view] = {fits, text("at {}, {}", builder.where.brief(), problem)};
  } else {
    builder.emit(builder.require({fits, problem}));
  }
  return view;
}

Operand subscript(const Operand& operand, const std::vector<Subscript>& subscripts, const Builder* builder,
                  const SourceLocation& where) {
  const size_t rank = operand.shape().size();
  // A buffer that was declared with no axes has one, of one element.
  if (subscripts.empty() && rank == 1 && operand.shape().front().is(1)) {
    return subscript(operand, {Subscript{.start = 0}}, builder, where);
  }
  if (subscripts.size() != rank) {
    throw Error(where, "`{}` has the shape {}, so it takes {} {}, not {}", operand.name(), describe(operand.shape()),
                rank, rank == 1 ? "index" : "indices", subscripts.size());
  }
  const auto index = [&](const Expr& value) {
    return as_index(value, text("an index of `{}`", operand.name()), where);
  };
  Operand result{operand.buffer, operand.starts, operand.extents};
  auto next = subscripts.begin();
  for (size_t axis = 0; axis < operand.starts.size(); ++axis) {
    const Expr& length = operand.extents[axis];
    if (!length) continue;
    const Subscript& part = *next++;
    Expr start = part.start ? index(part.start) : Expr(0);
    const auto from_end = [&](const Expr& position) {
      return part.is_slice ? is_negative_on_any_grid(builder, position) : is_negative(builder, position);
    };
    Expr extent;
    if (part.is_slice) {
      Expr stop = part.stop ? index(part.stop) : length;
      if (!part.stop && from_end(start)) start = start + length;
      if (from_end(stop) && !from_end(start)) stop = stop + length;
      extent = Facts().simplify(stop - start);
      if (extent.constant().value_or(0) < 0) {
        throw Error(where, "the slice {}:{} of `{}` runs backwards", to_string(start), to_string(stop), operand.name());
      }
    }
    if (!operand.is_whole && from_end(start)) start = start + length;
    result.starts[axis] = operand.starts[axis] + start;
    result.extents[axis] = extent;
  }
  return result;
}

Operand pinned(Builder& builder, Operand operand) {
  if (operand.is_whole) return operand;
  for (Expr& start : operand.starts) start = builder.snapshot("start", start);
  for (Expr& extent : operand.extents) {
    if (extent) extent = builder.snapshot("extent", builder.facts().simplify(extent));
  }
  return operand;
}

bool is_negative(const Builder* builder, const Expr& position) {
  if (!builder) return position.constant().value_or(0) < 0;
  const Facts& facts = builder->facts();
  return facts.bounds(position).most < 0 && facts.bounds(facts.hide_hashes(position)).most < 0;
}

Exprs resolve_starts(Builder& builder, const Buffer& buffer, Exprs starts, const Exprs& extents) {
  note_use(builder, buffer);
  const Facts& facts = builder.facts();
  for (size_t axis = 0; axis < starts.size(); ++axis) {
    const Expr written = starts[axis];
    const Expr& length = buffer->shape[axis];
    const bool from_end = extents[axis].is(1)
                              ? is_negative(&builder, written)
                              : is_negative_on_any_grid(&builder, written + maximum(extents[axis], 1) - 1);
    if (from_end) starts[axis] = written + length;
    if (buffer->scope == Scope::Global || !builder.top().reachable) continue;
    if (facts.bounds(starts[axis]).most >= 0 && facts.bounds(starts[axis] + extents[axis]).least <= length.constant()) {
      continue;
    }
    const std::string part = extents[axis].is(1) ? text("index {}", to_string(written))
                                                 : text("the slice {}:{}", to_string(written),
                                                        to_string(facts.simplify(written + extents[axis])));
    throw Error(builder.where, "{} is outside axis {} of `{}`, which has the shape {}", part, axis, buffer->name,
                describe(buffer->shape));
  }
  return starts;
}

Element element_at(Builder& builder, const Operand& operand, std::string_view operation) {
  const Exprs box = operand.box();
  if (!std::ranges::all_of(box, [](const Expr& extent) { return extent.is(1); })) {
    throw Error(builder.where, "{} takes one element, but was given {} of `{}`", operation, describe(operand.shape()),
                operand.name());
  }
  for (const Var& axis : builder.top().axes) {
    const auto depends = [&](const Expr& index) { return uses_outside_loads(index, axis); };
    if (operand.buffer->scope != Scope::Local || std::ranges::none_of(operand.starts, depends)) continue;
    throw Error(builder.where, "the local buffer `{}` is indexed by `{}`, a variable of T.Parallel", operand.name(),
                axis->name)
        .hint("each thread has its own copy of a local buffer; use T.alloc_fragment, or T.serial");
  }
  return {operand.buffer, resolve_starts(builder, operand.buffer, operand.starts, box)};
}

Region region_of(Builder& builder, const Operand& operand, std::string_view operation) {
  if (operand.is_point()) {
    throw Error(builder.where, "{} takes a buffer or a region, but was given one element of `{}`", operation,
                operand.name())
        .hint("write slices, such as A[i : i + 64, :]");
  }
  if (bits_of(operand.buffer->type) < 8) {
    throw UnsupportedError(builder.where, "{} cannot work on the packed `{}`", operation, operand.name())
        .hint("copy it to a shared buffer or a fragment first");
  }
  const Operand fixed = pinned(builder, operand);
  Region region{operand.buffer, resolve_starts(builder, operand.buffer, fixed.starts, fixed.box())};
  for (const Expr& extent : fixed.box()) {
    if (extent.constant().value_or(0) < 1) {
      throw Error(builder.where, "{} needs positive constant extents, but those of `{}` are {}", operation,
                  operand.name(), describe(operand.box()));
    }
    region.extents.push_back(*extent.constant());
  }
  for (Expr& start : region.starts) start = agreed(builder, start, text("an offset in {}", operation), builder.where);
  return region;
}

int axis_of(int dim, size_t rank, const Operand& operand, const SourceLocation& where) {
  const int count = static_cast<int>(rank);
  if (dim < -count || dim >= count) {
    throw Error(where, "dim is {}, but `{}` has the shape {}", dim, operand.name(), describe(operand.shape()));
  }
  return dim < 0 ? dim + count : dim;
}

Buffer whole_buffer(Builder& builder, const Operand& operand, std::string_view operation) {
  const Operand all = Operand::whole(operand.buffer);
  // A variable is the one element of its buffer.
  const bool may_be_all = !operand.is_point() || operand.buffer->scope == Scope::Local;
  if (may_be_all && same(operand.starts, all.starts) && same(operand.box(), all.extents)) {
    note_use(builder, operand.buffer);
    return operand.buffer;
  }
  throw Error(builder.where, "{} takes a whole buffer, but was given a part of `{}`", operation, operand.name());
}

Expr read(const Element& element, const SourceLocation& where) {
  if (!element.buffer->arrivals.empty()) throw Error(where, "the barrier `{}` has no value", element.buffer->name);
  return bits_of(element.buffer->type) < 8 ? read_packed(element) : load(element);
}

Stmt write(Builder& builder, const Element& element, const Expr& value) {
  const Buffer& buffer = element.buffer;
  if (!buffer->arrivals.empty()) throw Error(builder.where, "the barrier `{}` cannot be stored to", buffer->name);
  const Expr converted = convert(value, declared_type(buffer));
  if (bits_of(buffer->type) >= 8) return {Store{element, converted}, builder.where};
  if (buffer->scope != Scope::Global && buffer->scope != Scope::Shared) {
    throw UnsupportedError(builder.where, "the {} view `{}` of a {} cannot be stored to", name_of(buffer->type),
                           buffer->name, noun_for(buffer->scope))
        .hint(text("allocate it as {}, or pack the bytes by hand", name_of(buffer->type)));
  }
  return write_packed(element, converted, builder.facts(), builder.where);
}

void store(Builder& builder, const Operand& point, const Expr& value) {
  builder.launch(text("a store to `{}`", point.name()));
  if (!point.is_point()) {
    throw Error(builder.where, "a slice of `{}` cannot be assigned to", point.name()).hint("use T.fill or T.copy");
  }
  const Element element = element_at(builder, point, "a store");
  if (!store_to_reducer(builder, element, value)) builder.emit(write(builder, element, value));
}

}  // namespace tegula::builder
