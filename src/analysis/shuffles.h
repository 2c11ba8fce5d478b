#pragma once

#include "ir/stmt.h"

namespace tegula {

/// The thread whose value a shuffle gives to `thread`. Both count from a multiple of the shuffle's width.
inline Expr source_of(const Shuffle& shuffle, const Expr& thread) {
  const Expr given = cast(DType::Int32, shuffle.lane);
  const Expr distance = given % kLanes;
  const Expr first = thread / shuffle.width * shuffle.width;
  const Expr end = first + shuffle.width;
  switch (shuffle.kind) {
    case Shuffle::Kind::Xor:
      if (given.constant() >= 0 && given.constant() < shuffle.width) return thread ^ given;
      return select((thread ^ distance) < end, thread ^ distance, thread);
    case Shuffle::Kind::Up: return select(thread - distance >= first, thread - distance, thread);
    case Shuffle::Kind::Down: return select(thread + distance < end, thread + distance, thread);
    default: return first + given % shuffle.width;
  }
}

}  // namespace tegula
