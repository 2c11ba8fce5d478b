// From an element's indices to its place in memory.
#pragma once

#include "analysis/facts.h"

namespace tegula {

/// The offset of an element from the start of its storage, in elements of its buffer's type; not simplified.
/// A fragment counts as a row-major array.
Expr offset_of(const Element& element);
/// The same, but not cut to 32 bits where an index has 64, so that two offsets can be compared.
Expr uncut_offset(const Element& element);
/// The same for a shared element, but without the XOR of its swizzle, which bulk copies and matrix units apply.
Expr unswizzled_offset(const Element& element);

/// What must hold, and is not proved, for an element to be inside its global tensor. True for other scopes.
Expr in_bounds(const Element& element, const Facts& facts);
/// What a read outside the tensor gives.
Expr outside_value(const Buffer& buffer);

/// The bytes that the address of a buffer's storage is a multiple of.
int base_alignment(const Buffer& buffer);

/// A shared buffer as its placement sees it.
struct TileShape {
  int64_t rows;
  int64_t columns;
};
TileShape tile_shape(const Buffer& buffer);

}  // namespace tegula
