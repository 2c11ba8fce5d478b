// Whether a view has the size of the buffer that it sees.
#pragma once

#include "ir/buffer.h"

namespace tegula::builder {

/// The condition under which `view` may be used: a constant if the sizes are polynomials.
///
/// The sizes must be equal. A view may also fall short because a division rounded down, unless that changes the pitch
/// of the rows: (n // 4, 4) sees most of (n,), but (m, n // 4, 4) would shear (m, n).
Expr fits_base(const Buffer& view);

}  // namespace tegula::builder
