#include "passes/overlap/boxes.h"

#include <algorithm>

#include "layout/placement.h"
#include "target/target.h"

namespace tegula {
namespace {

constexpr int64_t kBoxRows = 16;

std::pair<Digit, Digit> cut(const Digit& digit, int64_t low) {
  return {{low, digit.axis, digit.stride}, {digit.extent / low, digit.axis, digit.stride * low}};
}

}  // namespace

std::optional<Boxes> find_boxes(const Layout& layout, int element_bytes, int warp_size) {
  Boxes boxes;
  for (const Digit& digit : layout.thread_digits()) {
    const int64_t low = std::min(digit.extent, warp_size / span_of(boxes.lane));
    if (digit.extent % low != 0 || warp_size % (span_of(boxes.lane) * low) != 0) return std::nullopt;
    if (low > 1) boxes.lane.push_back(cut(digit, low).first);
    if (low < digit.extent) boxes.warp.push_back(cut(digit, low).second);
  }
  // Grow the box along each axis by whichever digit continues it, up to one swizzled line by a few rows.
  const Shape limits{kBoxRows, Placement::kLineBytes / element_bytes};
  Digits slots = layout.slot_digits();
  std::vector<int64_t> taken(slots.size(), 1);
  size_t lanes_taken = 0;
  for (const int axis : {kRow, kColumn}) {
    int64_t& extent = boxes.extents[axis];
    const auto continues = [&](const Digit& digit) { return digit.axis == axis && digit.stride == extent; };
    for (int64_t before = 0; before != extent;) {
      before = extent;
      if (const auto lane = std::ranges::find_if(boxes.lane, continues); lane != boxes.lane.end()) {
        extent *= lane->extent;
        ++lanes_taken;
      } else if (const auto slot = std::ranges::find_if(slots, continues); slot != slots.end()) {
        int64_t& low = taken[slot - slots.begin()];
        while (slot->extent % (2 * low) == 0 && extent * 2 * low <= limits[axis]) low *= 2;
        extent *= low;
      }
    }
  }
  for (size_t index = 0; index < slots.size(); ++index) {
    boxes.slot.push_back(cut(slots[index], taken[index]).first);
    boxes.box.push_back(cut(slots[index], taken[index]).second);
  }
  const int64_t row_bytes = boxes.extents[kColumn] * element_bytes;
  if (lanes_taken != boxes.lane.size() ||
      Placement::widest(boxes.extents[kRow], row_bytes).swizzle_bytes != row_bytes) {
    return std::nullopt;
  }
  return boxes;
}

}  // namespace tegula
