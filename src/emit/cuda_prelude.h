#pragma once

#include <set>
#include <string>
#include <string_view>

#include "ir/stmt.h"
#include "target/target.h"

namespace tegula {

/// The device code that a module's kernels call. Instructions with many forms are written out for each form in use.
class CudaPrelude {
 public:
  /// Each defines the function that issues the instruction, and returns its name with its template arguments.
  std::string function_for(const MatrixMultiply& product);
  std::string function_for(const BulkMove& move);
  std::string function_for(const TensorMove& move);
  std::string tensor_product(const MatrixMultiply& product, int blocks);
  /// A lane has `count` elements of each tile.
  std::string wmma_transfer(const Buffer& array, int count, Scope memory, bool column_major, bool stores);
  std::string wmma_product(const MatrixMultiply& product, int operand_count, int sum_count);

  /// All that `kernels` needs.
  std::string text_for(std::string_view kernels, const Target& target) const;

 private:
  std::set<std::string> definitions_;
};

}  // namespace tegula
