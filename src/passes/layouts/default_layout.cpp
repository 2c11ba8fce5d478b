#include "passes/layouts/default_layout.h"

#include <algorithm>
#include <numeric>

#include "analysis/effects.h"
#include "ir/loops.h"

namespace tegula {
namespace {

/// The axis along which the loop's most costly access runs, and the bytes of the narrowest element accessed along it.
struct Sweep {
  int axis;
  int64_t element_bytes = 4;
};

Sweep find_sweep(const Parallel& loop, const Shape& shape) {
  std::vector<std::pair<Access, int>> sweeping;
  walk(loop.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->scope != Scope::Global && access.buffer->scope != Scope::Shared) continue;
      for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0 && !access.starts.empty(); --axis) {
        if (shape[axis] == 1 || !uses(access.starts.back(), loop.axes[axis])) continue;
        sweeping.emplace_back(access, axis);
        break;
      }
    }
  });
  if (sweeping.empty()) return {static_cast<int>(shape.size()) - 1};
  const auto cost = [&](const std::pair<Access, int>& entry) {
    const Access& access = entry.first;
    const auto varies = [&](const Var& axis) {
      return std::ranges::any_of(access.starts, [&](const Expr& index) { return uses(index, axis); });
    };
    return std::tuple(std::ranges::count_if(loop.axes, varies), access.buffer->scope == Scope::Global, access.kind);
  };
  Sweep sweep{std::ranges::max(sweeping, {}, cost).second, kVectorBytes};
  for (const auto& [access, axis] : sweeping) {
    if (axis == sweep.axis) sweep.element_bytes = std::min<int64_t>(sweep.element_bytes, bytes_of(access.buffer->type));
  }
  return sweep;
}

}  // namespace

Layout default_layout(const Parallel& loop, const Threads& team) {
  const Shape shape = constant_extents(loop).value();
  const Sweep sweep = find_sweep(loop, shape);
  int64_t vector =
      std::gcd(shape[sweep.axis], loop.coalesced_width > 0 ? loop.coalesced_width : kVectorBytes / sweep.element_bytes);
  // Narrower vectors keep more threads busy, but an asynchronous copy costs the same whatever its width.
  while (vector > 1 && loop.coalesced_width == 0 && !loop.asynchronous && volume(shape) / vector < team.count)
    vector /= 2;

  std::vector<int> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + sweep.axis, axes.begin() + sweep.axis + 1, axes.end());
  Shape turned;
  for (const int axis : axes) turned.push_back(shape[axis]);
  const Layout layout = Layout::coalesced(turned, team.count, vector);
  const auto turned_back = [&](Digits digits) {
    for (Digit& digit : digits) digit.axis = axes[digit.axis];
    return digits;
  };
  return {shape, turned_back(layout.thread_digits()), turned_back(layout.slot_digits()), team.first};
}

}  // namespace tegula
