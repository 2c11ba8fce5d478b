// A target may list one instruction in several forms, which deal its operands out to the lanes differently.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "analysis/effects.h"
#include "target/target.h"

namespace tegula {

/// What is written by the tile operations that `starts` picks, and by those that read any fragment so written.
BufferSet written_from(const Stmt& body, const std::function<bool(const Stmt&, const Effects&)>& starts);

/// Chooses among the forms for the GEMMs of one launch. It reads the launch's body once.
class UnitForms {
 public:
  UnitForms(const Stmt& body, const Target& target);

  /// The forms of `gemm.unit` that suit the GEMM better, best first.
  ///
  /// The best takes another GEMM's sums as its left operand where they are. After that come those whose lanes hold the
  /// longest runs along the operands' rows in memory, which vector loads can then fill.
  std::vector<const MatrixUnit*> better_for(const Gemm& gemm) const;

 private:
  /// GEMMs into one fragment take the same form if they agree on B's order, depth and type.
  using Kind = std::tuple<bool, int64_t, DType>;
  struct Uses {
    BufferSet flows_into;
    bool is_left_operand = false;
    std::set<Kind> sums_of;
  };

  static Kind kind_of(const Gemm& gemm) { return {gemm.transpose_b, gemm.k(), gemm.b.buffer->type}; }
  bool may_rearrange_sums(const Gemm& gemm) const;

  const Target& target_;
  BufferSet from_products_;
  std::map<Buffer, Uses, BufferOrder> fragments_;
  bool has_right_fragment_ = false;
};

}  // namespace tegula
