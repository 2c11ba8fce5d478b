#include "passes/shared/default_layout.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "analysis/effects.h"
#include "ir/loops.h"

namespace tegula {
namespace {

/// The axis along which the loop's most costly access runs, and the fewest bytes that an access steps along it.
struct Sweep {
  int axis;
  int64_t element_bytes = 4;
  bool padded = false;  ///< Whether it runs along the padded rows of a shared buffer.
};

/// The index whose steps are the shortest in memory: the last, unless a tensor's strides say otherwise.
const Expr& innermost_index(const Access& access) {
  const Exprs& strides = access.buffer->strides;
  const auto unit = std::find_if(strides.rbegin(), strides.rend(), [](const Expr& stride) { return stride.is(1); });
  const bool is_turned = unit != strides.rend() && access.starts.size() == strides.size() &&
                         !access.buffer->shape.rbegin()[unit - strides.rbegin()].is(1);
  return access.starts.rbegin()[is_turned ? unit - strides.rbegin() : 0];
}

Sweep find_sweep(const Parallel& loop, const Shape& shape) {
  std::vector<std::pair<Access, int>> sweeping;
  walk(loop.body, [&](const Stmt& stmt) {
    for (const Access& access : own_accesses(stmt)) {
      if (access.buffer->scope != Scope::Global && access.buffer->scope != Scope::Shared) continue;
      for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0 && !access.starts.empty(); --axis) {
        if (shape[axis] == 1 || !uses(innermost_index(access), loop.axes[axis])) continue;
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
    if (axis != sweep.axis) continue;
    sweep.padded = sweep.padded || root(access.buffer)->placement.padding_bytes != 0;
    // An iteration that steps over several elements is a vector already.
    const Expr& index = innermost_index(access);
    const Expr step = Facts().simplify(substitute(index, {{loop.axes[axis], loop.axes[axis] + 1}}) - index);
    const int64_t elements = std::clamp<int64_t>(step.constant().value_or(1), 1, kVectorBytes);
    const auto bytes =
        static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(elements))) * bytes_of(access.buffer->type);
    sweep.element_bytes = std::min(sweep.element_bytes, bytes);
  }
  return sweep;
}

/// The threads that fill a line of shared memory are served together. Where they span several padded rows of n chunks
/// each, those share no bank if they are n apart.
Digits with_rows_apart(Digits thread) {
  constexpr int64_t kChunks = Placement::kLineBytes / Placement::kChunkBytes;
  if (thread.size() < 2 || kChunks % thread[0].extent != 0 || thread[1].extent % kChunks != 0) return thread;
  const int64_t chunks = thread[0].extent;
  const Digit rows = thread[1];
  thread[1] = {kChunks / chunks, rows.axis, rows.stride * chunks};
  thread.insert(thread.begin() + 2,
                {{chunks, rows.axis, rows.stride}, {rows.extent / kChunks, rows.axis, rows.stride * kChunks}});
  return thread;
}

}  // namespace

int sweep_axis(const Parallel& loop) { return find_sweep(loop, constant_extents(loop).value()).axis; }

Layout default_layout(const Parallel& loop, const Threads& team) {
  const Shape shape = constant_extents(loop).value();
  const Sweep sweep = find_sweep(loop, shape);
  int64_t vector =
      std::gcd(shape[sweep.axis], loop.coalesced_width > 0 ? loop.coalesced_width : kVectorBytes / sweep.element_bytes);
  // Narrower vectors keep more threads busy, but an asynchronous copy costs the same whatever its width.
  while (vector > 1 && loop.coalesced_width == 0 && !loop.asynchronous && volume(shape) / vector < team.count)
    vector /= 2;
  // So do vectors of half the width that leave no slot empty, and no round of loads then needs a branch.
  const int64_t round = team.count * vector;
  if (loop.coalesced_width == 0 && !loop.asynchronous && vector * sweep.element_bytes == kVectorBytes && vector > 1 &&
      volume(shape) % round == round / 2) {
    vector /= 2;
  }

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
  const bool in_chunks = sweep.padded && vector * sweep.element_bytes == Placement::kChunkBytes;
  const Digits thread = in_chunks ? with_rows_apart(layout.thread_digits()) : layout.thread_digits();
  return {shape, turned_back(thread), turned_back(layout.slot_digits()), team.first};
}

}  // namespace tegula
