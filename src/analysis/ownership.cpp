#include "analysis/ownership.h"

#include <algorithm>
#include <utility>

#include "analysis/evaluate.h"

namespace tegula {
namespace {

using Values = std::vector<int64_t>;

bool is_punned(const Buffer& buffer) { return buffer->type != root(buffer)->type; }

Expr position_of(const Element& element) { return row_major(element.indices, constant_shape(element.buffer)); }

int64_t counter_points(const FragmentAccess& access) {
  Shape extents;
  for (const Counter& counter : access.counters) extents.push_back(counter.extent);
  return volume(extents);
}

/// For an access whose indices are just whole axes of the loop: the fragment's axis for each of those, or kReplica.
std::optional<std::vector<int>> projection(const Shape& loop_shape, const FragmentAccess& access) {
  if (access.element.buffer->base) return std::nullopt;
  const Shape shape = constant_shape(access.element.buffer);
  std::vector<int> targets(loop_shape.size(), Digit::kReplica);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const Expr& index = access.element.indices[axis];
    const size_t source = std::ranges::find(access.axes, index.get(), &Expr::get) - access.axes.begin();
    if (source == access.axes.size() && shape[axis] == 1 && index.is(0)) continue;
    if (source == access.axes.size() || loop_shape[source] != shape[axis]) return std::nullopt;
    if (targets[source] != Digit::kReplica) return std::nullopt;
    targets[source] = axis;
  }
  return targets;
}

/// The layout with its axes renamed. Threads along a dropped axis become copies, and slots along it vanish.
Layout relabelled(const Layout& layout, const Shape& shape, const std::vector<int>& targets) {
  const auto renamed = [&](Digits digits) {
    for (Digit& digit : digits) digit.axis = digit.axis == Digit::kReplica ? digit.axis : targets[digit.axis];
    return digits;
  };
  Digits slot = renamed(layout.slot_digits());
  std::erase_if(slot, [](const Digit& digit) { return digit.axis == Digit::kReplica; });
  return {shape, renamed(layout.thread_digits()), slot, layout.first_thread()};
}

/// Whether `relabelled` keeps the axis of every digit. One on an axis of extent 1 marks places that hold nothing.
bool keeps_every_digit(const Layout& layout, const std::vector<int>& targets) {
  const auto is_lost = [&](const Digit& digit) { return digit.axis >= 0 && targets[digit.axis] == Digit::kReplica; };
  return std::ranges::none_of(layout.thread_digits(), is_lost) && std::ranges::none_of(layout.slot_digits(), is_lost);
}

/// The element for each (counter point, iteration) in row-major order, or kHole outside the fragment.
std::optional<Values> touched(const Shape& loop_shape, const FragmentAccess& access) {
  Exprs variables;
  Shape shape;
  for (const Counter& counter : access.counters) {
    variables.push_back(counter.variable);
    shape.push_back(counter.extent);
  }
  variables.insert(variables.end(), access.axes.begin(), access.axes.end());
  shape.insert(shape.end(), loop_shape.begin(), loop_shape.end());
  if (is_punned(access.element.buffer) || volume(shape) > kMostPoints) return std::nullopt;
  auto elements = evaluate(position_of(access.element), all_points(variables, shape), volume(shape));
  if (!elements) return std::nullopt;
  const int64_t size = volume(constant_shape(access.element.buffer));
  for (int64_t& element : *elements) element = element < 0 || element >= size ? kHole : element;
  return elements;
}

/// The element that each thread touches, for each slot of the loop at each counter point, slots fastest.
using Columns = std::vector<ElementTable>;

std::optional<Columns> reach(const Layout& loop, const FragmentAccess& access) {
  const int64_t points = counter_points(access);
  if (volume({points, loop.slots(), loop.threads()}) > kMostPoints) return std::nullopt;
  const auto elements = touched(loop.shape(), access);
  if (!elements) return std::nullopt;
  const int64_t iterations = volume(loop.shape());
  const int32_t* table = loop.table().data();
  const int64_t slots = loop.slots();
  Columns columns(points * slots, ElementTable(loop.threads()));
  for (int64_t column = 0; column < std::ssize(columns); ++column) {
    const int64_t* at_point = elements->data() + column / slots * iterations;
    const int32_t* iteration = table + column % slots;
    for (int32_t& element : columns[column]) {
      element = *iteration == kHole ? kHole : static_cast<int32_t>(at_point[*iteration]);
      iteration += slots;
    }
  }
  return columns;
}

/// The layout with these slots, less the empty ones.
std::optional<Layout> from_columns(const Shape& shape, Columns columns, int first_thread) {
  std::erase_if(columns, [](const ElementTable& column) { return std::ranges::max(column) == kHole; });
  if (columns.empty()) return std::nullopt;
  ElementTable table;
  for (size_t thread = 0; thread < columns.front().size(); ++thread) {
    for (const ElementTable& column : columns) table.push_back(column[thread]);
  }
  return Layout::fit(shape, static_cast<int>(columns.size()), std::move(table), first_thread);
}

/// How many places hold each element.
std::vector<int> copies_in(const Layout& layout) {
  std::vector<int> copies(volume(layout.shape()));
  for (const int32_t element : layout.table()) {
    if (element != kHole) ++copies[element];
  }
  return copies;
}

/// The one slot of `fragment` in which each thread holds its element of `column`; kHole if it is empty.
std::optional<int64_t> common_slot(const ElementTable& column, int first_thread, const Layout& fragment) {
  const int64_t slots = fragment.slots();
  const int32_t* table = fragment.table().data();
  int64_t slot = kHole;
  int64_t holder = first_thread - fragment.first_thread() - 1;
  for (const int32_t element : column) {
    ++holder;
    if (element == kHole) continue;
    if (holder < 0 || holder >= fragment.threads()) return std::nullopt;
    const int32_t* row = table + holder * slots;
    if (slot == kHole) slot = std::find(row, row + slots, element) - row;
    if (slot == slots || row[slot] != element) return std::nullopt;
  }
  return slot;
}

bool writes_every_copy(const Layout& loop, const Layout& fragment, const Columns& columns) {
  if (!fragment.is_replicated()) return true;
  const std::vector<int> runners = copies_in(loop);
  const std::vector<int> holders = copies_in(fragment);
  for (int64_t column = 0; column < std::ssize(columns); ++column) {
    for (int64_t thread = 0; thread < loop.threads(); ++thread) {
      const int32_t element = columns[column][thread];
      const int32_t iteration = loop.table()[thread * loop.slots() + column % loop.slots()];
      if (element != kHole && holders[element] != runners[iteration]) return false;
    }
  }
  return true;
}

Expr table_expr(const Values& values, const Expr& index) {
  if (const auto digits = fit_digits(values, kHole)) return digit_sum(*digits, 0, index) + values[0];
  ElementTable table;
  for (const int64_t value : values) table.push_back(static_cast<int32_t>(std::max<int64_t>(value, 0)));
  return lookup(std::move(table), index);
}

}  // namespace

FragmentAccess FragmentAccess::of(std::vector<Var> axes, Element element, const std::vector<Counter>& enclosing) {
  FragmentAccess access{std::move(axes), std::move(element)};
  for (const Counter& counter : enclosing) {
    if (uses(position_of(access.element), counter.variable)) access.counters.push_back(counter);
  }
  return access;
}

std::optional<Layout> image(const Layout& loop, const FragmentAccess& access) {
  const Shape shape = constant_shape(root(access.element.buffer));
  if (const auto targets = projection(loop.shape(), access); targets && loop.has_digits()) {
    if (volume(shape) < volume(loop.shape()) || keeps_every_digit(loop, *targets))
      return relabelled(loop, shape, *targets);
  }
  const auto columns = reach(loop, access);
  if (!columns) return std::nullopt;
  // Slots of the loop that touch the same elements, holes aside, are one slot of the fragment.
  Columns merged;
  const auto agree = [](int32_t a, int32_t b) { return a == b || a == kHole || b == kHole; };
  for (const ElementTable& column : *columns) {
    const auto twin =
        std::ranges::find_if(merged, [&](const auto& kept) { return std::ranges::equal(kept, column, agree); });
    if (twin == merged.end()) {
      merged.push_back(column);
    } else {
      std::ranges::transform(*twin, column, twin->begin(), [](int32_t a, int32_t b) { return std::max(a, b); });
    }
  }
  std::vector<int> last_holder(volume(shape), -1);
  for (int thread = 0; thread < loop.threads(); ++thread) {
    for (const ElementTable& column : merged) {
      if (column[thread] != kHole && std::exchange(last_holder[column[thread]], thread) == thread) return std::nullopt;
    }
  }
  if (std::ranges::count(last_holder, -1) > 0) return std::nullopt;
  return from_columns(shape, std::move(merged), loop.first_thread());
}

std::optional<Layout> preimage(const Layout& fragment, const Shape& loop_shape, const FragmentAccess& access) {
  if (!access.counters.empty()) {
    // The layout for the first round of the serial loops, if it serves the others too.
    Substitution first;
    for (const Counter& counter : access.counters)
      first.emplace_back(counter.variable, integer(0, counter.variable->type));
    const auto layout = preimage(fragment, loop_shape,
                                 {access.axes, {access.element.buffer, substitute(access.element.indices, first)}});
    return layout && held_slot(*layout, fragment, access, false, Var("slot")) ? layout : std::nullopt;
  }
  if (const auto targets = projection(loop_shape, access); targets && fragment.has_digits()) {
    if (volume(loop_shape) != volume(fragment.shape())) return std::nullopt;
    std::vector<int> sources(fragment.shape().size(), Digit::kReplica);
    for (int axis = 0; axis < std::ssize(loop_shape); ++axis) {
      if ((*targets)[axis] != Digit::kReplica) sources[(*targets)[axis]] = axis;
    }
    if (keeps_every_digit(fragment, sources)) return relabelled(fragment, loop_shape, sources);
  }
  const auto elements = touched(loop_shape, access);
  if (!elements) return std::nullopt;
  ElementTable iteration_of(volume(fragment.shape()), kHole);
  for (int32_t iteration = 0; iteration < std::ssize(*elements); ++iteration) {
    const int64_t element = (*elements)[iteration];
    if (element == kHole || std::exchange(iteration_of[element], iteration) != kHole) return std::nullopt;
  }
  Columns columns(fragment.slots());
  for (size_t place = 0; place < fragment.table().size(); ++place) {
    const int32_t element = fragment.table()[place];
    columns[place % columns.size()].push_back(element == kHole ? kHole : iteration_of[element]);
  }
  return from_columns(loop_shape, std::move(columns), fragment.first_thread());
}

std::optional<Expr> held_slot(const Layout& loop, const Layout& fragment, const FragmentAccess& access, bool writes,
                              const Expr& slot) {
  if (is_punned(access.element.buffer)) return std::nullopt;
  const auto targets = loop.has_digits() ? projection(loop.shape(), access) : std::nullopt;
  if (targets && (!writes || keeps_every_digit(loop, *targets)) &&
      relabelled(loop, fragment.shape(), *targets) == fragment) {
    // The fragment's slots are the loop's, without the digits on dropped axes.
    Digits kept = loop.slot_digits();
    int64_t weight = 1;
    for (Digit& digit : kept) {
      const bool dropped = digit.axis == Digit::kReplica || (*targets)[digit.axis] == Digit::kReplica;
      digit = dropped ? Digit{digit.extent} : Digit{digit.extent, 0, std::exchange(weight, weight * digit.extent)};
    }
    return weight == loop.slots() ? slot : digit_sum(kept, 0, slot);
  }
  const int before = loop.first_thread() - fragment.first_thread();
  if (fragment.is_everywhere() && before >= 0 && before + loop.threads() <= fragment.threads() &&
      (!writes || (loop.is_everywhere() && loop.threads() == fragment.threads()))) {
    if (!writes || touched(loop.shape(), access)) return position_of(access.element);
  }

  const auto columns = reach(loop, access);
  if (!columns || (writes && !writes_every_copy(loop, fragment, *columns))) return std::nullopt;
  Values slots;
  for (const ElementTable& column : *columns) {
    const auto found = common_slot(column, loop.first_thread(), fragment);
    if (!found) return std::nullopt;
    slots.push_back(*found);
  }
  if (slots.empty()) return 0;
  Expr point = 0;
  for (const Counter& counter : access.counters) point = point * counter.extent + cast(DType::Int32, counter.variable);
  return table_expr(slots, point * loop.slots() + slot);
}

Digits on_next_axes(Digits digits) {
  for (Digit& digit : digits) ++digit.axis;
  return digits;
}

Expr digit_sum(const Digits& digits, int axis, const Expr& number) {
  Expr sum = 0;
  int64_t weight = 1;
  for (const Digit& digit : digits) {
    if (digit.axis == axis) {
      const Expr value = &digit == &digits.back() ? number / weight : number / weight % digit.extent;
      sum = value * (axis == Digit::kReplica ? 1 : digit.stride) + sum;
    }
    weight *= digit.extent;
  }
  return sum;
}

Held held_by(const Layout& layout, const Expr& thread, const Expr& slot) {
  const Shape& shape = layout.shape();
  if (layout.has_digits()) {
    const auto coordinate = [&](int axis) {
      return digit_sum(layout.thread_digits(), axis, thread) + digit_sum(layout.slot_digits(), axis, slot);
    };
    Held held{.exists = boolean(true), .is_first_copy = equal(coordinate(Digit::kReplica), 0)};
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      held.coordinates.push_back(coordinate(axis));
      int64_t furthest = 0;
      for (const Digits* digits : {&layout.thread_digits(), &layout.slot_digits()}) {
        for (const Digit& digit : *digits) furthest += digit.axis == axis ? (digit.extent - 1) * digit.stride : 0;
      }
      if (furthest >= shape[axis]) held.exists = both(held.exists, held.coordinates.back() < shape[axis]);
    }
    return held;
  }
  // One table tells all: -1 for a hole, else twice the element, plus one in every copy but the first.
  ElementTable coded = layout.table();
  std::vector<bool> seen(volume(shape));
  for (int32_t& entry : coded) {
    if (entry == kHole) continue;
    const bool again = seen[entry];
    seen[entry] = true;
    entry = 2 * entry + (again ? 1 : 0);
  }
  const Expr entry = lookup(std::move(coded), thread * layout.slots() + slot);
  return {unravel(entry / 2, shape), entry >= 0, layout.is_replicated() ? equal(entry % 2, 0) : boolean(true)};
}

}  // namespace tegula
