// How the layout of a loop and the layout of a fragment that it indexes bear on each other.
#pragma once

#include <optional>
#include <vector>

#include "ir/stmt.h"

namespace tegula {

/// A serial loop of constant extent around an access.
struct Counter {
  Var variable;
  int64_t extent;
};

/// An access to a fragment from the body of a loop.
struct FragmentAccess {
  std::vector<Var> axes;  ///< The loop's.
  Element element;
  /// The serial loops that the indices depend on. Once unrolled, they are further slots of the loop.
  std::vector<Counter> counters;

  /// Keeps those of `enclosing` that `element` uses.
  static FragmentAccess of(std::vector<Var> axes, Element element, const std::vector<Counter>& enclosing);
};

/// The fragment layout under which each thread of `loop` holds just what it touches, if that covers the fragment.
std::optional<Layout> image(const Layout& loop, const FragmentAccess& access);
/// The loop layout under which each iteration runs wherever its element is held, if no two touch the same one.
std::optional<Layout> preimage(const Layout& fragment, const Shape& loop_shape, const FragmentAccess& access);

/// The fragment's slot that the access touches from the loop's `slot`, if every thread holds what it touches, at a slot
/// that is the same in all of them. For a write, every holder of an element must also be running its iteration.
std::optional<Expr> held_slot(const Layout& loop, const Layout& fragment, const FragmentAccess& access, bool writes,
                              const Expr& slot);

/// The digits of a layout that has no copies, in a tile with a new first axis.
Digits on_next_axes(Digits digits);
/// The part of `number` that these digits add to the coordinate on `axis`.
Expr digit_sum(const Digits& digits, int axis, const Expr& number);

/// What a thread (counted from the layout's first) holds in a slot.
struct Held {
  Exprs coordinates;
  Expr exists;
  Expr is_first_copy;
};
Held held_by(const Layout& layout, const Expr& thread, const Expr& slot);

}  // namespace tegula
