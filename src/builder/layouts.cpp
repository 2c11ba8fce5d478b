#include "builder/layouts.h"

#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "analysis/evaluate.h"
#include "builder/scalars.h"
#include "ir/print.h"

namespace tegula::builder {
namespace {

/// A larger T.Layout is tested for collisions on a corner of this size.
constexpr int64_t kMostTestedPoints = 1 << 17;

void check_shape(const Shape& shape, const SourceLocation& where) {
  if (shape.empty() || std::ranges::min(shape) < 1 || std::ranges::max(shape) > INT32_MAX) {
    throw Error(where, "a layout needs a shape of positive extents, not {}", describe(shape));
  }
}

void check_points(const Shape& shape, int64_t replicas, const SourceLocation& where) {
  check_shape(shape, where);
  if (replicas < 1) throw Error(where, "replicate must be positive, not {}", replicas);
  if (volume({volume(shape), replicas}) > kMostPoints) {
    throw Error(where, "a T.Fragment of shape {} with {} replicas has more than {} places", describe(shape), replicas,
                kMostPoints);
  }
}

Shape values_of(const Expr& expr, const Exprs& axes, const Shape& shape, const SourceLocation& where) {
  const auto values = evaluate(as_index(expr, "a layout's result", where), all_points(axes, shape), volume(shape));
  if (!values) throw Error(where, "the layout `{}` must depend on its index alone", to_string(expr));
  if (std::ranges::min(*values) < 0) {
    throw Error(where, "the layout `{}` gives the negative value {}", to_string(expr), std::ranges::min(*values));
  }
  return *values;
}

int64_t extent_of(const Expr& coordinate, const std::vector<Var>& axes, Shape shape, const SourceLocation& where) {
  Facts facts;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (!uses(coordinate, axes[axis])) shape[axis] = 1;
    facts = facts.within(axes[axis], shape[axis]);
  }
  if (volume(shape) <= kMostPoints) {
    return std::ranges::max(values_of(coordinate, {axes.begin(), axes.end()}, shape, where)) + 1;
  }
  const Interval range = facts.bounds(coordinate);
  if (range.least < 0 || range.most == INT64_MAX) {
    throw Error(where, "the range of the layout `{}` cannot be found", to_string(coordinate));
  }
  return range.most + 1;
}

Shape coordinates_of(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

/// The first two positions that hold equal keys.
std::optional<std::pair<int64_t, int64_t>> collision(const Shape& keys) {
  Shape sorted = keys;
  std::sort(sorted.data(), sorted.data() + sorted.size());
  const auto twice = std::ranges::adjacent_find(sorted);
  if (twice == sorted.end()) return std::nullopt;
  const auto first = std::ranges::find(keys, *twice);
  return std::pair(first - keys.begin(), std::find(first + 1, keys.end(), *twice) - keys.begin());
}

/// Each value's rank among the distinct ones.
std::vector<int32_t> ranks(const Shape& values) {
  const std::set<int64_t> distinct(values.begin(), values.end());
  const Shape sorted(distinct.begin(), distinct.end());
  std::vector<int32_t> result;
  for (const int64_t value : values) {
    result.push_back(static_cast<int32_t>(std::ranges::lower_bound(sorted, value) - sorted.begin()));
  }
  return result;
}

Exprs checked_index(const Exprs& index, const Shape& shape, const SourceLocation& where) {
  if (index.size() != shape.size()) {
    throw Error(where, "a layout of shape {} takes {} indices, not {}", describe(shape), shape.size(), index.size());
  }
  Exprs result;
  for (const Expr& value : index) result.push_back(cast(DType::Int32, as_index(value, "a layout's index", where)));
  return result;
}

/// The same layout with only replica 0.
ThreadLayout first_replica(const ThreadLayout& layout) {
  ThreadLayout result{layout.shape};
  for (size_t place = 0; place < layout.thread.size(); place += layout.replicas) {
    result.thread.push_back(layout.thread[place]);
    result.slot.push_back(layout.slot[place]);
  }
  return result;
}

bool first_replica_is_lowest(const ThreadLayout& layout) {
  for (size_t place = 0; place < layout.thread.size(); ++place) {
    if (layout.thread[place] < layout.thread[place - place % layout.replicas]) return false;
  }
  return true;
}

}  // namespace

MemoryLayout MemoryLayout::traced(const Shape& shape, const std::vector<Var>& axes, const Exprs& coordinates,
                                  const SourceLocation& where) {
  check_shape(shape, where);
  MemoryLayout layout{shape, axes};
  for (const Expr& coordinate : coordinates) {
    layout.coordinates.push_back(as_index(coordinate, "a layout's result", where));
    layout.extents.push_back(extent_of(layout.coordinates.back(), axes, shape, where));
  }
  if (volume(layout.extents) == INT64_MAX) throw Error(where, "the layout's results are too large");
  Shape corner = shape;
  while (volume(corner) > kMostTestedPoints) *std::ranges::max_element(corner) /= 2;
  const Shape offsets = values_of(layout.flattened().offset, {axes.begin(), axes.end()}, corner, where);
  if (const auto pair = collision(offsets)) {
    throw Error(where, "the layout puts the elements {} and {} in the same place",
                describe(coordinates_of(pair->first, corner)), describe(coordinates_of(pair->second, corner)));
  }
  if (volume(layout.extents) < volume(shape)) {
    throw Error(where, "the layout has {} places for {} elements", volume(layout.extents), volume(shape));
  }
  return layout;
}

MemoryLayout MemoryLayout::swizzled(const Buffer& buffer, std::optional<int> swizzle_bytes,
                                    const SourceLocation& where) {
  if (std::ranges::any_of(buffer->shape, [](const Expr& extent) { return extent.is(0); })) {
    throw Error(where, "`{}` has the shape {}, which is empty, so it cannot take a layout", buffer->name,
                describe(buffer->shape));
  }
  if (!std::ranges::all_of(buffer->shape, [](const Expr& extent) { return extent.constant() > 0; })) {
    throw Error(where, "a layout needs a constant shape, but `{}` has {}", buffer->name, describe(buffer->shape));
  }
  MemoryLayout layout{constant_shape(buffer)};
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) layout.axes.emplace_back(text("i{}", axis));
  const int bytes = bytes_of(buffer->type);
  const int64_t columns = layout.shape.back();
  const int64_t rows = volume(layout.shape) / columns;
  const Placement placement = swizzle_bytes ? Placement{*swizzle_bytes} : Placement::widest(rows, columns * bytes);
  const int64_t panel = placement.panel_columns(columns, bytes);
  if (columns % panel != 0) {
    throw Error(where, "a swizzle over {} bytes does not divide the rows of `{}`, which have {}",
                placement.swizzle_bytes, buffer->name, columns * bytes);
  }
  const Expr column = layout.axes.back();
  const Expr row =
      row_major({layout.axes.begin(), layout.axes.end() - 1}, {layout.shape.begin(), layout.shape.end() - 1});
  Expr offset = row * columns + column;
  if (placement.swizzle_bytes != 0) {
    offset = (column / panel * rows + row) * panel + column % panel;
    const Expr line = offset / (Placement::kLineBytes / bytes);
    offset = offset ^ (line % (placement.swizzle_bytes / Placement::kChunkBytes) * (Placement::kChunkBytes / bytes));
  }
  layout.coordinates = {offset};
  layout.extents = {volume(layout.shape)};
  return layout;
}

Exprs MemoryLayout::at(const Exprs& index, const SourceLocation& where) const {
  const Exprs values = checked_index(index, shape, where);
  Substitution substitution;
  for (size_t axis = 0; axis < axes.size(); ++axis) substitution.emplace_back(axes[axis], values[axis]);
  return substitute(coordinates, substitution);
}

IndexMap MemoryLayout::flattened() const {
  const DType type = volume(extents) > INT32_MAX ? DType::Int64 : DType::Int32;
  Expr offset = integer(0, type);
  for (size_t axis = 0; axis < extents.size(); ++axis) offset = offset * extents[axis] + cast(type, coordinates[axis]);
  return {axes, offset, volume(extents)};
}

ThreadLayout ThreadLayout::traced(const Shape& shape, int64_t replicas, const std::vector<Var>& axes,
                                  const Expr& thread, const Exprs& slot, const SourceLocation& where) {
  check_points(shape, replicas, where);
  Shape places = shape;
  places.push_back(replicas);
  const Exprs variables(axes.begin(), axes.end());
  const Shape threads = values_of(thread, variables, places, where);
  if (std::ranges::max(threads) >= kMostPoints) {
    throw Error(where, "the layout names thread {}, which no block has", std::ranges::max(threads));
  }
  Shape slots(threads.size());
  for (const Expr& coordinate : slot) {
    const std::vector<int32_t> values = ranks(values_of(coordinate, variables, places, where));
    const int64_t extent = std::ranges::max(values) + 1;
    for (size_t place = 0; place < slots.size(); ++place) slots[place] = slots[place] * extent + values[place];
  }
  if (slot.empty()) {
    // A second replica on one thread takes the slot of the first, and is refused below.
    Shape taken(std::ranges::max(threads) + 1);
    Shape newest(taken.size(), -1);
    for (size_t place = 0; place < slots.size(); ++place) {
      const int64_t element = static_cast<int64_t>(place) / replicas;
      if (std::exchange(newest[threads[place]], element) != element) ++taken[threads[place]];
      slots[place] = taken[threads[place]] - 1;
    }
  }
  ThreadLayout layout{shape, replicas, {threads.begin(), threads.end()}, ranks(slots)};
  Shape keys;
  for (size_t place = 0; place < threads.size(); ++place) {
    keys.push_back(threads[place] * kMostPoints + layout.slot[place]);
  }
  if (const auto pair = collision(keys)) {
    const auto place_name = [&](int64_t place) {
      const std::string element = describe(coordinates_of(place / replicas, shape));
      return replicas == 1 ? element : text("replica {} of {}", place % replicas, element);
    };
    throw Error(where, "T.Fragment gives both {} and {} the same slot of thread {}", place_name(pair->first),
                place_name(pair->second), threads[pair->first]);
  }
  return layout;
}

int ThreadLayout::threads() const { return std::ranges::max(thread) + 1; }

ThreadLayout ThreadLayout::replicated(int64_t copies, const SourceLocation& where) const {
  check_points(shape, copies < 1 ? copies : volume({replicas, copies, 1}), where);
  check_points({threads()}, copies, where);
  const int span = threads();
  ThreadLayout result{shape, replicas * copies};
  for (int64_t place = 0; place < volume(shape) * result.replicas; ++place) {
    const int64_t replica = place % result.replicas;
    const int64_t source = place / result.replicas * replicas + replica % replicas;
    result.thread.push_back(static_cast<int32_t>(thread[source] + replica / replicas * span));
    result.slot.push_back(slot[source]);
  }
  return result;
}

ThreadLayout ThreadLayout::repeated(const Shape& counts, bool on_threads, bool last_axis_fastest,
                                    const SourceLocation& where) const {
  if (counts.size() != shape.size() || std::ranges::min(counts) < 1) {
    throw Error(where, "repeat needs a positive count for each axis of {}, not {}", describe(shape), describe(counts));
  }
  ThreadLayout result{shape, replicas};
  for (size_t axis = 0; axis < shape.size(); ++axis) result.shape[axis] = volume({shape[axis], counts[axis]});
  check_points(result.shape, replicas, where);
  const int span = on_threads ? threads() : std::ranges::max(slot) + 1;
  check_points(counts, span, where);
  for (int64_t element = 0; element < volume(result.shape); ++element) {
    const Shape index = coordinates_of(element, result.shape);
    int64_t source = 0;
    int64_t copy = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      source = source * shape[axis] + index[axis] % shape[axis];
      const size_t next = last_axis_fastest ? axis : shape.size() - 1 - axis;
      copy = copy * counts[next] + index[next] / shape[next];
    }
    const auto shift = static_cast<int32_t>(copy * span);
    for (int64_t place = source * replicas; place < (source + 1) * replicas; ++place) {
      result.thread.push_back(thread[place] + (on_threads ? shift : 0));
      result.slot.push_back(slot[place] + (on_threads ? 0 : shift));
    }
  }
  return result;
}

ThreadLayout ThreadLayout::reshaped(const Shape& extents, const SourceLocation& where) const {
  check_shape(extents, where);
  if (volume(extents) != volume(shape)) {
    throw Error(where, "a layout of shape {} cannot be reshaped to {}", describe(shape), describe(extents));
  }
  return {extents, replicas, thread, slot};
}

Expr ThreadLayout::thread_at(const Exprs& index, const SourceLocation& where) const {
  const Expr element = row_major(checked_index(index, shape, where), shape);
  const auto constant = element.constant();
  if (!constant) return lookup(first_replica(*this).thread, minimum(maximum(element, 0), volume(shape) - 1));
  if (*constant < 0 || *constant >= volume(shape)) {
    throw Error(where, "the index {} is outside a layout of shape {}", describe(index), describe(shape));
  }
  return thread[*constant * replicas];
}

void check_cover(const Shape& shape, const Shape& extents, std::string_view role, const SourceLocation& where) {
  if (shape.size() != extents.size()) {
    throw Error(where, "{} has the shape {}, but needs {} axes to cover {}", role, describe(shape), extents.size(),
                describe(extents));
  }
  if (!std::ranges::equal(shape, extents, std::greater_equal<>())) {
    throw Error(where, "{} has the shape {}, which does not cover {}", role, describe(shape), describe(extents));
  }
}

Layout ThreadLayout::fitted(const Shape& extents, int available, std::string_view role,
                            const SourceLocation& where) const {
  check_cover(shape, extents, role, where);
  if (threads() > available) {
    throw Error(where, "{} needs {} threads, but only {} run here", role, threads(), available);
  }
  const int slots = std::ranges::max(slot) + 1;
  if (int64_t{threads()} * slots > kMostPoints * 4) {
    throw Error(where, "{} gives each of {} threads {} slots, nearly all of them empty", role, threads(), slots);
  }
  ElementTable table(static_cast<size_t>(threads()) * slots, kHole);
  // A thread needs an element only once, and must not run an iteration twice.
  ElementTable newest(threads(), kHole);
  for (size_t place = 0; place < thread.size(); ++place) {
    const auto element = static_cast<int32_t>(place / replicas);
    if (std::exchange(newest[thread[place]], element) == element) continue;
    table[static_cast<size_t>(thread[place]) * slots + slot[place]] = element;
  }
  const Layout layout = Layout::fit(shape, slots, std::move(table));
  return extents == shape ? layout : layout.cropped(extents);
}

void apply_loop_layout(Builder& builder, Parallel& loop, const ThreadLayout& layout, const SourceLocation& where) {
  Shape extents;
  Expr inside = boolean(true);
  for (size_t axis = 0; axis < loop.axes.size(); ++axis) {
    const Expr extent = loop.extents[axis];
    extents.push_back(builder.facts().bounds(extent).most);
    if (extent.constant()) continue;
    if (extents.back() >= INT32_MAX) {
      throw Error(where, "loop_layout cannot cover the extent `{}`, which has no known bound", to_string(extent))
          .hint("bound it with T.min");
    }
    inside = both(inside, loop.axes[axis] < extent);
    loop.extents[axis] = extents.back();
  }
  const int available = static_cast<int>(builder.top().threads.size());
  loop.layout = layout.fitted(extents, available, "loop_layout", where);
  // The passes leave stores to the lowest thread. Where that is not replica 0, the others can go if they keep nothing.
  const auto in_registers = [](const Buffer& buffer) {
    return buffer->scope == Scope::Fragment || buffer->scope == Scope::Local;
  };
  if (!first_replica_is_lowest(layout) && std::ranges::none_of(effects_of(loop.body).writes, in_registers)) {
    loop.layout = first_replica(layout).fitted(extents, available, "loop_layout", where);
  }
  loop.body = when(inside, loop.body);
  loop.annotated = true;
}

}  // namespace tegula::builder
