// mma.sync and wgmma. The lane layouts and the descriptors follow the PTX ISA, and on purpose share nothing with the
// compiler's own tables. An instruction sums in double and rounds once.
#include <algorithm>
#include <cstring>

#include "runtime/simulator/marks.h"

namespace tegula::simulator {
namespace {

constexpr int kChunkBytes = 16;

/// A factor, as `k` values for each row of A or column of B.
using Factor = std::vector<double>;

/// The places of the accumulators of all threads.
struct Accumulators {
  std::vector<char*> threads;
  Format format;
};

const Product& request_of(const Thread& thread) { return *static_cast<const Product*>(thread.request); }

void check_registers(const Operand& operand, int elements, int threads, Use use = Use::Read) {
  const int bytes = elements / threads * operand.format.bytes;
  locate(operand.start, bytes, std::max(4, operand.format.bytes));
  if (!machine_of(running()).grid.checked) return;
  follow_marks(running(), operand.start, bytes, use);
  use_marks(running());
}

/// A quad of lanes holds a line of the factor, each lane 32 bits of it at a time (or one wider element). A warp's
/// registers step first through its bands of eight lines, then along K.
Factor gather(std::span<const Thread> threads, Operand Product::*which, int lines, int k) {
  const Format format = (request_of(threads.front()).*which).format;
  const int run = std::max(1, 4 / format.bytes);
  const int warp_lines = lines * kWarpSize / static_cast<int>(threads.size());
  const int bands = warp_lines / 8;
  Factor factor(static_cast<size_t>(lines) * k);
  double* values = factor.data();
  for (int index = 0, count = static_cast<int>(threads.size()); index < count; index++) {
    const Place& start = (request_of(threads[index]).*which).start;
    const int lane = index % kWarpSize;
    for (int word = 0; word < bands * k / (4 * run); word++) {
      const int line = index / kWarpSize * warp_lines + word % bands * 8 + lane / 4;
      const int depth = (word / bands * 4 + lane % 4) * run;
      format.read(start.span.base + start.offset + word * run * format.bytes, run, values + line * k + depth);
    }
  }
  return factor;
}

Accumulators accumulators_of(std::span<const Thread> threads) {
  Accumulators accumulators{{}, request_of(threads.front()).c.format};
  for (const Thread& thread : threads) {
    const Place& start = request_of(thread).c.start;
    accumulators.threads.push_back(start.span.base + start.offset);
  }
  return accumulators;
}

/// A lane holds two neighbouring columns of row lane / 4 of each 8 x 8 block. Blocks step down first, then across.
void multiply(const Product& product, const Factor& a, const Factor& b, const Accumulators& c) {
  const int threads = static_cast<int>(c.threads.size());
  const int warp_rows = product.m * kWarpSize / threads;
  const int bands = warp_rows / 8;
  const int k = product.k;
  const double* const rows = a.data();
  const double* const columns = b.data();
  for (int index = 0; index < threads; index++) {
    const int lane = index % kWarpSize;
    char* element = c.threads[index];
    for (int slot = 0, slots = product.m * product.n / threads; slot < slots; slot++, element += c.format.bytes) {
      const double* row = rows + (index / kWarpSize * warp_rows + slot / 2 % bands * 8 + lane / 4) * k;
      const double* column = columns + (slot / 2 / bands * 8 + lane % 4 * 2 + slot % 2) * k;
      double sum = 0;
      if (product.accumulate) c.format.read(element, 1, &sum);
      for (const double* end = row + k; row != end; row += 4, column += 4) {
        sum += row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
      }
      c.format.write(element, sum);
    }
  }
}

/// 16 bytes of a factor in shared memory: the elements from (line, depth) on, along its contiguous axis.
struct Chunk {
  int64_t offset;  ///< From the start of the buffer.
  int line, depth;
};

/// A descriptor lays a tile out in core matrices of eight rows. A row is as long as the swizzle, or 16 bytes.
std::vector<Chunk> chunks_of(const Operand& tile, int lines, int k) {
  const int64_t start = running().block->address(tile.start);
  const int bytes = tile.format.bytes;
  const int run = kChunkBytes / bytes;
  const int pitch = std::max(tile.swizzle_bytes, kChunkBytes);
  const bool swapped = !tile.k_major && tile.swizzle_bytes == 0;
  const int next_rows = swapped ? tile.leading_bytes : tile.stride_bytes;
  const int next_columns = swapped ? tile.stride_bytes : tile.leading_bytes;
  if (!tile.k_major && bytes != 2) {
    throw Error(source_of(tile.start.line), "wgmma cannot transpose elements of {} bytes", bytes);
  }
  std::vector<Chunk> chunks;
  for (int row = 0; row < (tile.k_major ? lines : k); row++) {
    for (int column = 0; column < (tile.k_major ? k : lines); column += run) {
      const int64_t address = start + row / 8 * next_rows + row % 8 * pitch + column * bytes / pitch * next_columns +
                              column * bytes % pitch;
      chunks.push_back({swizzled(address, tile.swizzle_bytes) - start + tile.start.offset, tile.k_major ? row : column,
                        tile.k_major ? column : row});
    }
  }
  return chunks;
}

Factor gather(const Operand& tile, const std::vector<Chunk>& chunks, int k) {
  const int run = kChunkBytes / tile.format.bytes;
  const int step = tile.k_major ? 1 : k;
  Factor factor(chunks.size() * run);
  double* const values = factor.data();
  for (const Chunk& chunk : chunks) {
    double read[kChunkBytes];
    tile.format.read(tile.start.span.base + chunk.offset, run, read);
    for (int index = 0; index < run; index++) values[chunk.line * k + chunk.depth + index * step] = read[index];
  }
  return factor;
}

/// Each warp starts its own part of the product, so each must follow the writes. Its first lane stands for it.
void record_reads(const Operand& tile, const std::vector<Chunk>& chunks, std::span<const Thread> threads, bool by_warp,
                  const Stamp& stamp) {
  constexpr int kWarps = kGroupSize / kWarpSize;
  const Observer* warps[kWarps];
  for (int warp = 0; warp < kWarps; warp++) warps[warp] = &threads[warp * kWarpSize].observer;
  for (const Chunk& chunk : chunks) {
    record(*running().block, {tile.start.span, chunk.offset, tile.start.line}, kChunkBytes, Use::Read, stamp,
           by_warp ? std::span(warps + chunk.line / 16, 1) : std::span(warps, kWarps));
    use_marks(running());
  }
}

}  // namespace

void mma(const Product& product) {
  Machine& machine = machine_of(running());
  Meeting& warp = warp_of(running());
  const int line = product.c.start.line;
  if (warp.members.size() != kWarpSize) throw Error(source_of(line), "mma.sync needs a whole warp");
  check_registers(product.a, product.m * product.k, kWarpSize);
  check_registers(product.b, product.n * product.k, kWarpSize);
  check_registers(product.c, product.m * product.n, kWarpSize);
  Product request = product;
  if (!machine.meet(warp, kMma, &request, "the rest of the warp to multiply", line)) return;
  multiply(product, gather(warp.members, &Product::a, product.m, product.k),
           gather(warp.members, &Product::b, product.n, product.k), accumulators_of(warp.members));
  machine.wake(warp.waiting);
}

void wgmma(const Product& product) {
  const Thread& thread = running();
  Machine& machine = machine_of(thread);
  Warpgroup& group = group_of(thread);
  const std::span<const Thread> threads = group.meeting.members;
  const int line = product.c.start.line;
  const bool a_is_shared = product.a.start.span.space == Space::Shared;
  if (threads.size() != kGroupSize) throw Error(source_of(line), "wgmma needs a whole warpgroup");
  if (!a_is_shared) check_registers(product.a, product.m * product.k, kGroupSize);
  check_registers(product.c, product.m * product.n, kGroupSize, product.accumulate ? Use::Read : Use::Write);
  Product request = product;
  if (!machine.meet(group.meeting, kWgmma, &request, "the rest of the warpgroup to multiply", line)) return;

  for (const Thread& other : threads) {
    const Product& theirs = request_of(other);
    if (theirs.b.start.offset != product.b.start.offset || theirs.accumulate != product.accumulate ||
        (a_is_shared && theirs.a.start.offset != product.a.start.offset)) {
      throw Error(source_of(line), "{} and {} disagree on the operands of a wgmma", describe(other), describe(thread));
    }
  }
  const Stamp stamp{kMatrix, thread.observer.group, open_group(thread, Queue::Matrix)};
  const std::vector<Chunk> a = a_is_shared ? chunks_of(product.a, product.m, product.k) : std::vector<Chunk>();
  const std::vector<Chunk> b = chunks_of(product.b, product.n, product.k);
  record_reads(product.a, a, threads, true, stamp);
  record_reads(product.b, b, threads, false, stamp);
  const Factor registers = a_is_shared ? Factor() : gather(threads, &Product::a, product.m, product.k);
  group.products.pending.push_back({stamp.time, product.b.start, [=, c = accumulators_of(threads)] {
                                      multiply(product, a_is_shared ? gather(product.a, a, product.k) : registers,
                                               gather(product.b, b, product.k), c);
                                    }});
  machine.wake(group.meeting.waiting);
}

}  // namespace tegula::simulator
