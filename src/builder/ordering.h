// Tile operations that put elements in order: argmax, top-k and sort. They are spelled as loops and reductions.
#pragma once

#include "builder/buffers.h"

namespace tegula::builder {

/// Equal elements keep their order, and NaN counts as the largest value, as in PyTorch.
struct Ordering {
  enum class Kind : uint8_t {
    Extreme,  ///< The first element alone; the results may lack the axis. A NaN comes first in either direction.
    Leading,  ///< As many elements as the results have along the axis.
    Whole,
  };

  std::string operation;  ///< Its name, for errors.
  Kind kind = Kind::Whole;
  int axis = -1;  ///< Among the sliced axes of the source. If negative, it counts from the end.
  bool descending = false;
};

/// Writes the ordered elements of each line of `from` to `values`, and their places in the line to `places`.
void order(Builder& builder, const Operand& from, const std::optional<Operand>& values,
           const std::optional<Operand>& places, const Ordering& ordering);

}  // namespace tegula::builder
