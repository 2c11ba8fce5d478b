// How much a traced program computes and moves in one call.
#pragma once

#include <map>
#include <string>

#include "ir/program.h"

namespace tegula {

/// What is known of a call, by the names of the program's sizes and parameters.
struct CallValues {
  std::map<std::string, int64_t> scalars;  ///< Dynamic sizes and integer scalars.
  std::map<std::string, Shape> tables;     ///< The elements of integer tensors, in row-major order.
};

struct Work {
  double matrix_operations = 0;        ///< Two for each multiply-add of a product.
  DType matrix_type = DType::Float16;  ///< Of the operands of most of those.
  double other_operations = 0;         ///< One for each operation on floats.
  double copied_bytes = 0;             ///< That copies read from tensors and write to them, with every repeat.
  /// What must cross to or from memory if caches catch every repeat: each tensor at most once in each direction.
  double bytes = 0;
  /// If set, the first statement whose count the values do not tell. Such a loop is counted once, and a branch in full.
  SourceLocation uncounted;
};

/// The arithmetic in foreign source is not counted.
/// Counts that differ between blocks or rounds are estimated from an even sample, to about one part in a hundred.
Work count_work(const Program& program, const CallValues& call);

}  // namespace tegula
