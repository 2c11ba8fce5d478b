#pragma once

#include <optional>

#include "layout/layout.h"

namespace tegula {

/// A layout seen as boxes: lanes and `slot` fill one densely, while `warp` and `box` digits say where it lies.
struct Boxes {
  Shape extents{1, 1};
  Digits lane, slot, warp, box;
};

/// Empty unless the lanes of a warp fill boxes whose rows are whole swizzled lines.
std::optional<Boxes> find_boxes(const Layout& layout, int element_bytes, int warp_size);

}  // namespace tegula
