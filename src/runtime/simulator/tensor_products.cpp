// tcgen05.mma, tcgen05.cp and their commit. Descriptors and addresses arrive as the bits that the device would get, and
// are decoded here by the PTX ISA's tables. An instruction sums in double and rounds once.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "runtime/simulator/marks.h"
#include "runtime/simulator/services.h"
#include "runtime/simulator/tensor_memory.h"
#include "support/text.h"

namespace tegula::simulator {
namespace {

/// Every dense product is this deep.
constexpr int kDepthBytes = 32;

int field(uint64_t bits, int first, int last) {
  return static_cast<int>(bits >> first & ((uint64_t{2} << (last - first)) - 1));
}

/// PTX ISA, "Instruction descriptor".
struct TensorInstruction {
  int m, n;  ///< Of one block's sums.
  Format a, b;
  bool a_is_k_major, b_is_k_major;
  bool sums_integers;
};

TensorInstruction decode_instruction(const TensorProduct& product) {
  const uint32_t bits = product.instruction;
  const auto refuse = [&](std::string_view problem) {
    return Error(source_of(product.b.origin.line), "the instruction descriptor {} has {}", bits, problem);
  };
  const bool is_scaled = product.kind == TensorKind::Mxf8f6f4;
  const uint32_t known = 0x3 << 4 | 0x3f << 7 | 0xff << 15 | 0x1f << 24 | (is_scaled ? 1 << 23 | 0x3 << 29 : 0);
  if ((bits & ~known) != 0) throw refuse("bits that are reserved, or that ask for sparsity, saturation or negation");
  const auto format = [&](int code) {
    if (code >= TensorProduct::kCodes || product.formats[code].bytes == 0) throw refuse("a type that its kind lacks");
    return product.formats[code];
  };
  const TensorInstruction decoded{.m = field(bits, 24, 28) * 16 / product.blocks,
                                  .n = field(bits, 17, 22) * 8,
                                  .a = format(field(bits, 7, 9)),
                                  .b = format(field(bits, 10, 12)),
                                  .a_is_k_major = field(bits, 15, 15) == 0,
                                  .b_is_k_major = field(bits, 16, 16) == 0,
                                  .sums_integers = product.kind == TensorKind::I8};
  if (is_scaled ? field(bits, 23, 23) != 1 : field(bits, 4, 5) != (decoded.sums_integers ? 2 : 1))
    throw refuse(is_scaled ? "scales other than powers of two" : "sums other than its kind's 32-bit ones");
  const bool is_tall = decoded.m == 128 || (decoded.m == 64 && product.blocks == 1 && !is_scaled);
  if (!is_tall || decoded.n == 0 || decoded.n > 256 || decoded.n % (16 * product.blocks) != 0)
    throw refuse(text("the shape {}x{}", decoded.m * product.blocks, decoded.n));
  if (!decoded.a_is_k_major && !product.a_is_shared) throw refuse("a transposed operand in tensor memory");
  if (decoded.a.bytes == 4 && !(decoded.a_is_k_major && decoded.b_is_k_major))
    throw refuse("a transposed tf32 operand");
  return decoded;
}

/// PTX ISA, "Shared memory descriptor".
Operand decode_tile(const Descriptor& descriptor, const Format& format, bool k_major) {
  const uint64_t bits = descriptor.bits;
  const int mode = field(bits, 61, 63);
  if (field(bits, 14, 15) != 0 || field(bits, 30, 31) != 0 || field(bits, 46, 60) != 1 || mode % 2 != 0) {
    throw Error(source_of(descriptor.origin.line), "the shared-memory descriptor {} has wrong fixed bits", bits);
  }
  Place start = descriptor.origin;
  start.offset += field(bits, 0, 13) * 16 - running().block->address(start);
  return {start,  format, mode == 0 ? 0 : 256 >> (mode / 2), field(bits, 16, 29) * 16, field(bits, 32, 45) * 16,
          k_major};
}

/// A matrix in tensor memory. Of 64 rows, each quarter of the lanes has 16; the address says which.
class TensorRows {
 public:
  TensorRows(Block& block, uint32_t address, int rows, int line)
      : memory_(TensorMemory::in(block)), start_(address), rows_(rows) {
    if (start_.lane == 0 || (rows == 64 && start_.lane == TensorMemory::kBandLanes)) return;
    throw Error(source_of(line), "a matrix of {} rows cannot start at lane {} of tensor memory", rows, start_.lane);
  }
  int first_lane() const { return start_.lane; }
  TensorMemory::Cell* row(int index) const { return memory_.lane(lane_of(index)) + start_.column; }
  void touch(const std::shared_ptr<TensorAccess>& access, bool writes, int columns) const {
    for (int index = 0; index < rows_; index += TensorMemory::kBandLanes)
      memory_.touch(access, writes, lane_of(index), start_.column, columns, {&running(), 1});
  }

 private:
  int lane_of(int index) const { return start_.lane + (rows_ == 128 ? index : index / 16 * 32 + index % 16); }
  TensorMemory& memory_;
  TensorAddress start_;
  int rows_;
};

/// A left operand is packed along K.
SharedFactor read_packed(const TensorRows& matrix, const TensorInstruction& instruction, int line) {
  constexpr int kCells = kDepthBytes / sizeof(uint32_t);
  const int k = kDepthBytes / instruction.a.bytes;
  SharedFactor factor{std::vector<double>(static_cast<size_t>(instruction.m) * k), Marks(instruction.m)};
  for (int row = 0; row < instruction.m; row++) {
    uint32_t words[kCells];
    const TensorMemory::Cell* cells = matrix.row(row);
    for (int index = 0; index < kCells; index++) {
      words[index] = cells[index].bits;
      factor.marks[row] = std::max(factor.marks[row], mark_of_cell(cells[index].mark, line));
    }
    instruction.a.read(reinterpret_cast<const char*>(words), k, &factor.values[static_cast<size_t>(row) * k]);
  }
  return factor;
}

void add_product(const TensorRows& sums, const TensorInstruction& instruction, const SharedFactor& a,
                 const SharedFactor& b, bool accumulate, int line) {
  const int k = kDepthBytes / instruction.a.bytes;
  const Mark* const column_marks = b.marks.empty() ? nullptr : b.marks.data();
  for (int row = 0; row < instruction.m; row++) {
    const Mark row_mark = a.marks.empty() ? kWritten : a.marks[row];
    const double* const left = a.values.data() + static_cast<size_t>(row) * k;
    const double* right = b.values.data();
    TensorMemory::Cell* cell = sums.row(row);
    for (int column = 0; column < instruction.n; column++, cell++) {
      double sum = !accumulate                 ? 0
                   : instruction.sums_integers ? static_cast<double>(static_cast<int32_t>(cell->bits))
                                               : std::bit_cast<float>(cell->bits);
      for (const double* own = left; own != left + k; own += 4, right += 4)
        sum += own[0] * right[0] + own[1] * right[1] + own[2] * right[2] + own[3] * right[3];
      cell->bits = instruction.sums_integers ? static_cast<uint32_t>(static_cast<int64_t>(sum))
                                             : std::bit_cast<uint32_t>(static_cast<float>(sum));
      Mark mark = !accumulate ? kWritten : cell->mark == kUnwritten ? mark_of_cell(kUnwritten, line) : cell->mark;
      if (row_mark > mark) mark = row_mark;
      cell->mark = column_marks && column_marks[column] > mark ? column_marks[column] : mark;
    }
  }
}

/// The running thread's next work for the unit, which its next commit covers.
Stamp next_commit() { return {kMatrix, running().index, TensorMemory::current().of(running()).commits + 1}; }

std::shared_ptr<TensorAccess> unit_access(uint64_t chain, int line) {
  return std::make_shared<TensorAccess>(TensorAccess{TensorAccess::Kind::Product, running().block->index,
                                                     running().index, line, next_commit(), false, chain});
}

/// The unit runs a thread's copies of scales in order with its products. The manual promises that only of a copy
/// and a later product, but NVIDIA's own kernels rely on the rest.
constexpr uint64_t kScalesChain = 1;

/// The blocks that an instruction for `count` of them works on.
std::vector<Block*> sharing_blocks(int count, int line) {
  Block& own = *running().block;
  if (count != TensorMemory::current().blocks()) {
    throw Error(source_of(line), "an instruction for {} blocks uses tensor memory that was allocated for {}", count,
                TensorMemory::current().blocks());
  }
  if (count == 1) return {&own};
  const int first = own.rank() & ~1;
  return {&peer(first, line), &peer(first + 1, line)};
}

/// Multiplies each line of a factor by its scale, which is one byte of column `line / 32` in lane `line % 32`.
void scale_lines(SharedFactor& factor, const TensorRows& scales, int lines, int byte, int line) {
  constexpr int kBias = 127;
  scales.touch(unit_access(kScalesChain, line), false, (lines + kWarpSize - 1) / kWarpSize);
  factor.marks.resize(std::max<size_t>(factor.marks.size(), lines));
  for (int index = 0; index < lines; index++) {
    const TensorMemory::Cell& cell = scales.row(index % TensorMemory::kLanes)[index / kWarpSize];
    const int code = field(cell.bits, 8 * byte, 8 * byte + 7);
    const double scale = code == UINT8_MAX ? std::numeric_limits<double>::quiet_NaN() : std::ldexp(1.0, code - kBias);
    for (double& value : std::span(factor.values).subspan(static_cast<size_t>(index) * kDepthBytes, kDepthBytes))
      value *= scale;
    factor.marks[index] = std::max(factor.marks[index], mark_of_cell(cell.mark, line));
  }
}

/// Each block of a pair has half the columns.
SharedFactor read_columns(const TensorProduct& product, const TensorInstruction& instruction,
                          std::span<Block* const> blocks) {
  const Operand tile = decode_tile(product.b, instruction.b, instruction.b_is_k_major);
  const int columns = instruction.n / product.blocks;
  SharedFactor all;
  for (Block* block : blocks) {
    SharedFactor part = read_shared_factor(*block, tile, columns, kDepthBytes / instruction.b.bytes, next_commit());
    part.marks.resize(columns);
    all.values.insert(all.values.end(), part.values.begin(), part.values.end());
    all.marks.insert(all.marks.end(), part.marks.begin(), part.marks.end());
  }
  return all;
}

}  // namespace

void tensor_product(const TensorProduct& product) {
  const int line = product.b.origin.line;
  use_marks(running());
  const std::vector<Block*> blocks = sharing_blocks(product.blocks, line);
  const TensorInstruction instruction = decode_instruction(product);
  const int k = kDepthBytes / instruction.a.bytes;
  const SharedFactor columns = read_columns(product, instruction, blocks);
  for (Block* block : blocks) {
    const auto rows_at = [&](uint64_t address) {
      return TensorRows(*block, static_cast<uint32_t>(address), instruction.m, line);
    };
    const TensorRows sums = rows_at(product.sums);
    SharedFactor a;
    SharedFactor b = columns;
    if (product.a_is_shared) {
      a = read_shared_factor(*block, decode_tile(product.a, instruction.a, instruction.a_is_k_major), instruction.m, k,
                             next_commit());
    } else {
      const TensorRows left = rows_at(product.a.bits);
      if (left.first_lane() != sums.first_lane())
        throw Error(source_of(line), "a product's left operand lies in other lanes of tensor memory than its sums");
      left.touch(unit_access(0, line), false, kDepthBytes / sizeof(uint32_t));
      a = read_packed(left, instruction, line);
    }
    if (product.kind == TensorKind::Mxf8f6f4) {
      scale_lines(a, rows_at(product.a_scales), instruction.m, field(product.instruction, 29, 30), line);
      scale_lines(b, rows_at(product.b_scales), instruction.n, field(product.instruction, 4, 5), line);
    }
    // Only products of one shape on one accumulator are pipelined.
    const uint64_t chain = uint64_t{product.sums} << 32 | instruction.m << 20 | instruction.n << 8 | k;
    sums.touch(unit_access(chain, line), true, instruction.n);
    add_product(sums, instruction, a, b, product.accumulate, line);
  }
}

// The shape 32x128b.warpx4: each of 32 rows of 16 bytes goes to four lanes, one in each quarter.
void spread_scales(unsigned address, const Descriptor& rows, const Format& bytes, int blocks) {
  constexpr int kRowBytes = 16;
  constexpr int kCells = kRowBytes / sizeof(uint32_t);
  const int line = rows.origin.line;
  use_marks(running());
  for (Block* block : sharing_blocks(blocks, line)) {
    SharedFactor source =
        read_shared_factor(*block, decode_tile(rows, bytes, true), kWarpSize, kRowBytes, next_commit());
    source.marks.resize(kWarpSize);
    const TensorRows lanes(*block, address, TensorMemory::kLanes, line);
    lanes.touch(unit_access(kScalesChain, line), true, kCells);
    for (int lane = 0; lane < TensorMemory::kLanes; lane++) {
      const double* byte = &source.values[lane % kWarpSize * kRowBytes];
      for (TensorMemory::Cell& cell : std::span(lanes.row(lane), kCells)) {
        cell = {0, source.marks[lane % kWarpSize]};
        for (int shift = 0; shift < 32; shift += 8) cell.bits |= static_cast<uint32_t>(*byte++) << shift;
      }
    }
  }
}

void arrive_after_products(const Place& barrier, bool in_pair) {
  Thread& thread = running();
  // The arrival passes on what the thread knows, and the end of its products, which it does not yet know itself.
  Observer unit = thread.observer;
  unit.group = thread.index;
  unit.own[kMatrix] = ++TensorMemory::current().of(thread).commits;
  ++thread.observer.own[kPlain];
  for (Block* block : in_pair ? sharing_blocks(2, barrier.line) : std::vector{thread.block}) {
    PhaseBarrier& counter = phase_barrier(*block, barrier);
    Observer sender = unit;
    block == thread.block ? counter.gathering.add(sender) : counter.from_cluster.release(sender);
    count_arrival(counter, barrier);
    deliver(counter, 0);
  }
}

}  // namespace tegula::simulator
