#include "layout/layout.h"

#include <algorithm>
#include <mutex>

#include "support/text.h"

namespace tegula {
namespace {

using Values = std::vector<int64_t>;

Digits canonical(const Digits& digits) {
  Digits merged;
  for (Digit digit : digits) {
    if (digit.extent == 1) continue;
    if (digit.stride == 0 || digit.axis == Digit::kReplica) digit = {digit.extent};
    Digit* last = merged.empty() ? nullptr : &merged.back();
    if (last && last->axis == digit.axis && last->stride * last->extent == digit.stride) {
      last->extent *= digit.extent;
    } else {
      merged.push_back(digit);
    }
  }
  return merged;
}

/// The coordinate on `axis` that the digits give to each number that they span.
Values coordinates(const Digits& digits, int axis) {
  Values values{0};
  for (const Digit& digit : digits) {
    const size_t run = values.size();
    const int64_t stride = digit.axis == axis ? digit.stride : 0;
    for (size_t at = run; at < run * digit.extent; ++at) values.push_back(values[at - run] + stride);
  }
  return values;
}

/// Turns digits of a row-major index into digits of the axes, cutting those that run over the end of one.
std::optional<Digits> on_axes(const Digits& flat, const Shape& shape) {
  Digits digits;
  for (Digit digit : flat) {
    if (digit.stride < 0) return std::nullopt;
    if (digit.stride == 0) digits.push_back(digit);
    int64_t weight = 1;
    for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0 && digit.stride != 0 && digit.extent > 1; --axis) {
      const int64_t next_weight = weight * shape[axis];
      if (digit.stride < next_weight || axis == 0) {
        if (digit.stride % weight != 0) return std::nullopt;
        const int64_t stride = digit.stride / weight;
        const int64_t room = shape[axis] / stride;
        const bool cut = axis > 0 && shape[axis] % stride == 0 && digit.extent > room && digit.extent % room == 0;
        digits.push_back({cut ? room : digit.extent, axis, stride});
        digit = {cut ? digit.extent / room : 1, 0, next_weight};
      }
      weight = next_weight;
    }
  }
  return digits;
}

/// Whether only replica digits put an element in several places. Digits whose steps overlap, as in i + j, do so too.
bool copies_are_explicit(const Layout& layout) {
  int64_t copies = 1;
  for (const Digits* digits : {&layout.thread_digits(), &layout.slot_digits()}) {
    for (const Digit& digit : *digits) copies *= digit.axis == Digit::kReplica ? digit.extent : 1;
  }
  Values places(volume(layout.shape()));
  return std::ranges::all_of(layout.table(), [&](int32_t at) { return at == kHole || ++places[at] <= copies; });
}

/// How many threads, a divisor of `threads`, to spread over `count` items: the most that leave few of them idle.
int64_t share(int64_t count, int64_t threads) {
  for (int64_t taken = threads; taken > 1; --taken) {
    if (threads % taken == 0 && 4 * count >= 3 * round_up(count, taken)) return taken;
  }
  return 1;
}

std::string describe(const Digits& digits) {
  std::vector<std::string> parts;
  for (const auto& [extent, axis, stride] : digits) {
    parts.push_back(axis == Digit::kReplica ? text("{} copies", extent) : text("{}:{}@{}", extent, stride, axis));
  }
  return join(parts, " ");
}

}  // namespace

int64_t span_of(const Digits& digits) {
  int64_t span = 1;
  for (const Digit& digit : digits) span *= digit.extent;
  return span;
}

struct Layout::Enumeration {
  std::once_flag done;
  ElementTable table;
};

Layout::Layout(Shape shape, const Digits& thread, const Digits& slot, int first_thread)
    : shape_(std::move(shape)),
      thread_(canonical(thread)),
      slot_(canonical(slot)),
      first_thread_(first_thread),
      threads_(static_cast<int>(span_of(thread))),
      slots_(span_of(slot)),
      enumeration_(std::make_shared<Enumeration>()) {}

const ElementTable& Layout::table() const {
  std::call_once(enumeration_->done, [&] {
    if (!has_digits_) return;
    ElementTable& table = enumeration_->table;
    table.assign(threads_ * slots_, 0);
    for (int axis = 0; axis < std::ssize(shape_); ++axis) {
      const Values of_slot = coordinates(slot_, axis);
      const int64_t extent = shape_[axis];
      int32_t* entry = table.data();
      for (const int64_t start : coordinates(thread_, axis)) {
        for (const int64_t* step = of_slot.data(); step != of_slot.data() + slots_; ++step, ++entry) {
          const int64_t coordinate = start + *step;
          *entry = *entry == kHole || coordinate >= extent ? kHole : static_cast<int32_t>(*entry * extent + coordinate);
        }
      }
    }
  });
  return enumeration_->table;
}

std::optional<Digits> fit_digits(const Values& values, std::optional<int64_t> unknown) {
  const int64_t count = std::ssize(values);
  if (count == 0 || values[0] == unknown) return std::nullopt;
  Digits digits;
  Values low{values[0]};  // What the digits so far give for each position below the next digit's weight.
  for (int64_t weight = 1; weight < count;) {
    // A digit whose first step is unknown can only step out of the tile.
    if (values[weight] == unknown) return std::nullopt;
    const int64_t stride = values[weight] - values[0];
    int64_t extent = 2;
    while (weight * extent < count &&
           (values[weight * extent] == unknown || values[weight * extent] == values[0] + stride * extent)) {
      ++extent;
    }
    for (int64_t position = weight; position < std::min(weight * extent, count); ++position) {
      low.push_back(low[position - weight] + stride);
      if (values[position] != unknown && values[position] != low.back()) return std::nullopt;
    }
    digits.push_back({extent, stride == 0 ? Digit::kReplica : 0, stride});
    weight *= extent;
  }
  return digits;
}

Layout Layout::fit(Shape shape, int slots, ElementTable table, int first_thread) {
  const auto is_idle = [&](auto row) { return std::all_of(row, row + slots, [](int32_t at) { return at == kHole; }); };
  while (std::ssize(table) > slots && is_idle(table.end() - slots)) table.resize(table.size() - slots);
  while (std::ssize(table) > slots && is_idle(table.begin())) {
    table.erase(table.begin(), table.begin() + slots);
    ++first_thread;
  }
  const int threads = static_cast<int>(table.size() / slots);

  Values of_thread;
  for (int64_t thread = 0; thread < threads; ++thread) of_thread.push_back(table[thread * slots]);
  const auto digits_of = [&](const Values& values) {
    const auto flat = fit_digits(values, kHole);
    return flat ? on_axes(*flat, shape) : std::nullopt;
  };
  const auto thread = digits_of(of_thread);
  const auto slot = digits_of(Values(table.begin(), table.begin() + slots));
  if (thread && slot && span_of(*slot) == slots && span_of(*thread) == threads) {
    Layout candidate(shape, *thread, *slot, first_thread);
    if (candidate.table() == table && copies_are_explicit(candidate)) return candidate;
  }

  Layout layout;
  layout.shape_ = std::move(shape);
  layout.first_thread_ = first_thread;
  layout.threads_ = threads;
  layout.slots_ = slots;
  layout.has_digits_ = false;
  layout.enumeration_ = std::make_shared<Enumeration>();
  layout.enumeration_->table = std::move(table);
  return layout;
}

Layout Layout::coalesced(const Shape& shape, int threads, int64_t vector) {
  const int last = static_cast<int>(shape.size()) - 1;
  Shape runs = shape;
  runs[last] /= vector;
  Shape spread(shape.size(), 1);
  int64_t left = threads;
  for (int axis = last; axis >= 0; --axis) {
    spread[axis] = share(runs[axis], left);
    left /= spread[axis];
  }
  // Threads that no axis could use well still take what remains, though some then hold nothing.
  for (int axis = last; axis >= 0; --axis) {
    int64_t more = std::min(left, ceil_divide(runs[axis], spread[axis]));
    while (more > 1 && left % more != 0) ++more;
    if (more <= 1) continue;
    spread[axis] *= more;
    left /= more;
  }
  Digits thread;
  Digits slot{{vector, last, 1}};
  for (int axis = last; axis >= 0; --axis) {
    const int64_t unit = axis == last ? vector : 1;
    thread.push_back({spread[axis], axis, unit});
    slot.push_back({std::max<int64_t>(ceil_divide(runs[axis], spread[axis]), 1), axis, unit * spread[axis]});
  }
  return {shape, thread, slot};
}

Layout Layout::replicated(const Shape& shape, int threads) {
  Digits slot;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) slot.push_back({shape[axis], axis, 1});
  return {shape, {{threads}}, slot};
}

bool Layout::is_replicated() const {
  const auto copies = [](const Digit& digit) { return digit.axis == Digit::kReplica; };
  if (has_digits_) return std::ranges::any_of(thread_, copies) || std::ranges::any_of(slot_, copies);
  return std::ssize(table()) - std::ranges::count(table(), kHole) > volume(shape_);
}

bool Layout::is_everywhere() const { return *this == replicated(shape_, threads_).starting_at(first_thread_); }

Layout Layout::starting_at(int first_thread) const {
  Layout moved = *this;
  moved.first_thread_ = first_thread;
  return moved;
}

Layout Layout::cropped(const Shape& shape) const {
  if (shape == shape_) return *this;
  if (has_digits_) return {shape, thread_, slot_, first_thread_};
  ElementTable kept = table();
  for (int32_t& entry : kept) {
    int64_t rest = entry;
    int64_t position = 0;
    int64_t weight = 1;
    for (size_t axis = shape.size(); axis-- > 0 && entry != kHole;) {
      if (rest % shape_[axis] >= shape[axis]) entry = kHole;
      position += rest % shape_[axis] * weight;
      rest /= shape_[axis];
      weight *= shape[axis];
    }
    if (entry != kHole) entry = static_cast<int32_t>(position);
  }
  return fit(shape, static_cast<int>(slots_), std::move(kept), first_thread_);
}

bool Layout::operator==(const Layout& other) const {
  if (shape_ != other.shape_ || first_thread_ != other.first_thread_ || slots_ != other.slots_) return false;
  return has_digits_ && other.has_digits_ ? thread_ == other.thread_ && slot_ == other.slot_ : table() == other.table();
}

std::string to_string(const Layout& layout) {
  const std::string start = layout.first_thread() ? text(" from thread {}", layout.first_thread()) : "";
  if (!layout.has_digits()) return text("<table of {} threads by {} slots{}>", layout.threads(), layout.slots(), start);
  return text("<thread {}; slot {}{}>", describe(layout.thread_digits()), describe(layout.slot_digits()), start);
}

}  // namespace tegula
