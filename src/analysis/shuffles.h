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

/// Whether it asks for the lanes that have the same UInt32, rather than for those in which a Bool holds.
inline bool is_match(const Shuffle& shuffle) {
  return shuffle.kind == Shuffle::Kind::Ballot && shuffle.value->type != DType::Bool;
}

/// A match as a vote on each bit, for a device that has no instruction for it.
inline Stmts match_by_votes(const Shuffle& match, const SourceLocation& where) {
  Stmts steps;
  Expr lanes = integer(-1, DType::UInt32);
  for (int place = 0; place < bits_of(match.value->type); ++place) {
    const Expr is_set = equal(binary(Op::BitAnd, binary(Op::ShiftRight, match.value, place), 1), 1);
    const Var votes("votes", DType::UInt32), matching("matching", DType::UInt32);
    steps.emplace_back(Shuffle{Shuffle::Kind::Ballot, votes, is_set, 0}, where);
    steps.emplace_back(Let{matching, binary(Op::BitAnd, lanes, select(is_set, votes, unary(Op::BitNot, votes)))},
                       where);
    lanes = matching;
  }
  steps.emplace_back(Let{match.result, lanes}, where);
  return steps;
}

}  // namespace tegula
