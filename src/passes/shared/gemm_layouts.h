// What a GEMM's unit and partition demand of its operands. Shared by the passes that choose, place and lower.
#pragma once

#include "ir/visit.h"
#include "passes/shared/context.h"

namespace tegula {

enum class Role : uint8_t { A, B };

/// One operand of a GEMM, seen as `outer` (M or N) by K.
struct OperandView {
  const Region& region;
  bool k_major;  ///< K is the region's last axis.
  int64_t outer;
  int groups;  ///< How many groups divide `outer`.
  int spread;  ///< How much of K each of its elements stands for: 2 if it is sparse.

  OperandView(const Gemm& gemm, Role role);
  Element at(const Expr& outer_index, const Expr& k) const {
    return k_major ? region.at(outer_index, k) : region.at(k, outer_index);
  }
};

bool accepts(const MatrixUnit& unit, const MatrixUnit::Types& types);
const MatrixUnit::Operand& operand_of(const MatrixUnit& unit, Role role);
/// Whether the unit reads this operand from shared memory by itself.
bool reads_in_place(const Gemm& gemm, Role role);
/// Whether it reads this fragment from a twin in tensor memory.
bool reads_twin(const Gemm& gemm, Role role);
/// The rows and the columns of one instruction.
int instruction_height(const Gemm& gemm);
int instruction_width(const Gemm& gemm);

/// Slots run through one instruction's, then along N, then along M.
Layout accumulator_layout(const Gemm& gemm, int first_thread);
/// The layout of `k` columns of A or rows of B, in the region's own order of axes. Slots run through one
/// instruction's, then along K, then along M or N.
Layout operand_layout(const Gemm& gemm, Role role, int64_t k, int first_thread);
/// The same for the 16-bit pieces of a sparse operand's pattern.
Layout pattern_layout(const Gemm& gemm, int first_thread);

/// Whether the unit can read a shared operand that has this swizzle.
bool can_read_swizzled(const Gemm& gemm, Role role, int swizzle_bytes, const Facts& facts);
/// The buffers that `body` sees through a view of another type.
BufferSet punned_buffers(const Stmt& body);
/// The placements that a shared buffer may be given, best first: one or none if the user has given it a layout.
std::vector<Placement> possible_placements(const Buffer& buffer, const BufferSet& punned);

/// Whether a region is the whole of a two-axis fragment that is no view.
bool is_plain_fragment(const Region& region);
/// A Copy of a matrix into a new buffer, which `matrix` then names.
Stmt stage(Region& matrix, Scope scope, const SourceLocation& where, const std::optional<Layout>& layout = {});
/// A Gemm that sums in `sums`, between copies from and to its accumulator.
Stmt accumulate_in(const Buffer& sums, const Stmt& gemm);

}  // namespace tegula
