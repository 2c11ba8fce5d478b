// tcgen05.mma and its commit. Descriptors and addresses arrive as the bits that the device would get, and are decoded
// here by the PTX ISA's tables. An instruction sums in double and rounds once.
#include <algorithm>
#include <bit>
#include <cstring>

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
  int m, n;
  Format a, b;
  bool a_is_k_major, b_is_k_major;
  bool sums_integers;
};

TensorInstruction decode_instruction(const TensorProduct& product) {
  const uint32_t bits = product.instruction;
  const auto refuse = [&](std::string_view problem) {
    return Error(source_of(product.b.origin.line), "the instruction descriptor {} has {}", bits, problem);
  };
  constexpr uint32_t kKnown = 0x3 << 4 | 0x3f << 7 | 0xff << 15 | 0x1f << 24;
  if ((bits & ~kKnown) != 0) throw refuse("bits that are reserved, or that ask for sparsity, saturation or negation");
  const auto format = [&](int code) {
    if (code >= TensorProduct::kCodes || product.formats[code].bytes == 0) throw refuse("a type that its kind lacks");
    return product.formats[code];
  };
  const TensorInstruction decoded{.m = field(bits, 24, 28) * 16,
                                  .n = field(bits, 17, 22) * 8,
                                  .a = format(field(bits, 7, 9)),
                                  .b = format(field(bits, 10, 12)),
                                  .a_is_k_major = field(bits, 15, 15) == 0,
                                  .b_is_k_major = field(bits, 16, 16) == 0,
                                  .sums_integers = product.kind == TensorKind::I8};
  if (field(bits, 4, 5) != (decoded.sums_integers ? 2 : 1)) throw refuse("sums other than its kind's 32-bit ones");
  if ((decoded.m != 64 && decoded.m != 128) || decoded.n == 0 || decoded.n > 256 || decoded.n % 16 != 0)
    throw refuse(text("the shape {}x{}", decoded.m, decoded.n));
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
  TensorRows(uint32_t address, int rows, int line) : start_(address), rows_(rows) {
    if (start_.lane == 0 || (rows == 64 && start_.lane == TensorMemory::kBandLanes)) return;
    throw Error(source_of(line), "a matrix of {} rows cannot start at lane {} of tensor memory", rows, start_.lane);
  }
  int first_lane() const { return start_.lane; }
  TensorMemory::Cell* row(int index) const { return TensorMemory::current().lane(lane_of(index)) + start_.column; }
  void touch(const std::shared_ptr<TensorAccess>& access, bool writes, int columns) const {
    for (int index = 0; index < rows_; index += TensorMemory::kBandLanes)
      TensorMemory::current().touch(access, writes, lane_of(index), start_.column, columns, {&running(), 1});
  }

 private:
  int lane_of(int index) const { return start_.lane + (rows_ == 128 ? index : index / 16 * 32 + index % 16); }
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

}  // namespace

void tensor_product(const TensorProduct& product) {
  const Thread& thread = running();
  const int line = product.b.origin.line;
  use_marks(running());
  const TensorInstruction instruction = decode_instruction(product);
  const int k = kDepthBytes / instruction.a.bytes;
  const Stamp stamp{kMatrix, thread.index, TensorMemory::current().of(thread).commits + 1};
  const auto access = [&](uint64_t chain) {
    return std::make_shared<TensorAccess>(
        TensorAccess{TensorAccess::Kind::Product, thread.index, line, stamp, false, chain});
  };

  const TensorRows sums(product.sums, instruction.m, line);
  SharedFactor a;
  if (product.a_is_shared) {
    a = read_shared_factor(decode_tile(product.a, instruction.a, instruction.a_is_k_major), instruction.m, k, stamp);
  } else {
    const TensorRows left(static_cast<uint32_t>(product.a.bits), instruction.m, line);
    if (left.first_lane() != sums.first_lane())
      throw Error(source_of(line), "a product's left operand lies in other lanes of tensor memory than its sums");
    left.touch(access(0), false, kDepthBytes / sizeof(uint32_t));
    a = read_packed(left, instruction, line);
  }
  const SharedFactor b =
      read_shared_factor(decode_tile(product.b, instruction.b, instruction.b_is_k_major), instruction.n, k, stamp);
  // Only products of one shape on one accumulator are pipelined.
  sums.touch(access(uint64_t{product.sums} << 32 | instruction.m << 20 | instruction.n << 8 | k), true, instruction.n);
  add_product(sums, instruction, a, b, product.accumulate, line);
}

void arrive_after_products(const Place& barrier) {
  Thread& thread = running();
  const uint32_t time = ++TensorMemory::current().of(thread).commits;
  phase_barrier(*thread.block, barrier).gathering.add(thread.observer.slot(kMatrix, thread.index), time);
  arrive(barrier, 0, true);
}

}  // namespace tegula::simulator
