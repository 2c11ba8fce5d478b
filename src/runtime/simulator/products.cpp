// mma.sync and wgmma. The lane layouts and the descriptors follow the PTX ISA, and on purpose share nothing with the
// compiler's own tables. An instruction sums in double and rounds once.
#include <algorithm>
#include <cstring>
#include <utility>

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

// A thread's request is a SparseProduct, whose pattern has no span if the product is dense.
const Product& request_of(const Thread& thread) { return static_cast<const SparseProduct*>(thread.request)->product; }

bool is_sparse(const SparseProduct& request) { return request.pattern.span.base != nullptr; }

/// For each row of A, four bits for each chunk of its dense columns.
using Pattern = std::vector<uint64_t>;

/// With the sparsity selector 0. A quad of lanes has the rows g and g + 8. For bytes, lanes 0 and 2 hold the first and
/// lanes 1 and 3 the second. Otherwise lanes 0 and 1 each hold four chunks of both rows, and the others nothing.
Pattern gather_pattern(std::span<const Thread> threads) {
  Pattern rows(threads.size() / 2);
  for (size_t index = 0; index < threads.size(); index++) {
    const SparseProduct& request = *static_cast<const SparseProduct*>(threads[index].request);
    if (!is_sparse(request)) return {};
    uint32_t word = 0;
    std::memcpy(&word, request.pattern.span.base + request.pattern.offset, sizeof(word));
    const size_t row = index / kWarpSize * 16 + index % kWarpSize / 4;
    const size_t in_quad = index % 4;
    if (request.product.a.format.bytes == 1) {
      rows[row + in_quad % 2 * 8] |= uint64_t{word} << (in_quad / 2 * 32);
    } else if (in_quad < 2) {
      rows[row] |= uint64_t{word & 0xffff} << (in_quad * 16);
      rows[row + 8] |= uint64_t{word >> 16} << (in_quad * 16);
    }
  }
  return rows;
}

/// A with its zeros, if it has a pattern. A chunk is four elements, of which two are stored; a float counts as two.
Factor scatter(Factor stored, const Pattern& pattern, int element_bytes) {
  if (pattern.empty()) return stored;
  const size_t length = stored.size() / pattern.size();
  const size_t units = element_bytes == 4 ? 2 : 1;
  Factor dense(2 * stored.size());
  for (size_t row = 0; row < pattern.size(); row++) {
    for (size_t column = 0; column < length; column++) {
      const size_t unit = column * units;
      const size_t place = unit / 2 * 4 + (pattern[row] >> (2 * unit) & 3);
      dense[2 * row * length + place / units] += stored[row * length + column];
    }
  }
  return dense;
}

/// `use` is Write for sums that are about to be replaced.
void check_registers(const Operand& operand, int elements, int threads, Use use = Use::Read) {
  const int bytes = elements / threads * operand.format.bytes;
  locate(operand.start, bytes, std::max(4, operand.format.bytes));
  if (!machine_of(running()).grid.checked) return;
  use_marks(running());
  use == Use::Read ? mark_as_read(running(), operand.start, bytes) : follow_marks(running(), operand.start, bytes, use);
}

/// The highest mark in each row of A or column of B; empty if there is none.
using LineMarks = std::vector<Mark>;

/// Those of a factor in registers, which lie as `gather` says.
LineMarks marks_of(std::span<const Thread> threads, Operand Product::*which, int lines, int k) {
  if (machine_of(running()).unwritten_reads.empty()) return {};
  const int word_bytes = std::max(4, (request_of(threads.front()).*which).format.bytes);
  const int count = static_cast<int>(threads.size());
  const int bands = lines * kWarpSize / count / 8;
  LineMarks marks(lines);
  for (int index = 0; index < count; index++) {
    const Operand& operand = request_of(threads[index]).*which;
    const Mark* own = marks_at(*running().block, operand.start);
    for (int byte = 0; byte < lines * k / count * operand.format.bytes; byte++) {
      Mark& line = marks[(index / kWarpSize * bands + byte / word_bytes % bands) * 8 + index % kWarpSize / 4];
      line = std::max(line, own[byte]);
    }
  }
  return marks;
}

/// A row or column that nothing wrote spoils only its own sums, which lie as `multiply` says.
void mark_sums(std::span<const Thread> threads, const LineMarks& rows, const LineMarks& columns) {
  if (rows.empty() && columns.empty()) return;
  const int count = static_cast<int>(threads.size());
  for (int index = 0; index < count; index++) {
    const Product& product = request_of(threads[index]);
    const int bands = product.m * kWarpSize / count / 8;
    const int lane = index % kWarpSize;
    Mark* own = marks_at(*running().block, product.c.start);
    for (int slot = 0; slot < product.m * product.n / count; slot++) {
      const Mark row = rows.empty() ? kWritten : rows[(index / kWarpSize * bands + slot / 2 % bands) * 8 + lane / 4];
      const Mark column = columns.empty() ? kWritten : columns[slot / 2 / bands * 8 + lane % 4 * 2 + slot % 2];
      for (int byte = 0; byte < product.c.format.bytes; byte++, own++) *own = std::max({*own, row, column});
    }
  }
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
LineMarks record_reads(Block& block, const Operand& tile, const std::vector<Chunk>& chunks,
                       std::span<const Thread> threads, bool by_warp, const Stamp& stamp) {
  constexpr int kWarps = kGroupSize / kWarpSize;
  constexpr size_t kMostLines = 256;
  LineMarks marks;
  const Observer* warps[kWarps];
  size_t count = 0;
  for (; count * kWarpSize < threads.size(); count++) warps[count] = &threads[count * kWarpSize].observer;
  for (const Chunk& chunk : chunks) {
    record(block, {tile.start.span, chunk.offset, tile.start.line}, kChunkBytes, Use::Read, stamp,
           by_warp ? std::span(warps + chunk.line / 16, 1) : std::span(warps, count));
    const Marks found = std::exchange(running().carried, {});
    for (size_t byte = 0; byte < found.size(); byte++) {
      marks.resize(kMostLines);
      Mark& line = marks[chunk.line + (tile.k_major ? 0 : byte / tile.format.bytes)];
      line = std::max(line, found[byte]);
    }
  }
  return marks;
}

/// The extent of A along K, having checked the register of its pattern.
int stored_depth(const SparseProduct& request) {
  if (!is_sparse(request)) return request.product.k;
  locate(request.pattern, 4, 4);
  access(request.pattern, 4, Use::Read, nullptr, kWholeByte);
  return request.product.k / 2;
}

}  // namespace

SharedFactor read_shared_factor(Block& block, const Operand& tile, int lines, int k, const Stamp& stamp) {
  const std::vector<Chunk> chunks = chunks_of(tile, lines, k);
  LineMarks marks = record_reads(block, tile, chunks, {&running(), 1}, false, stamp);
  Operand theirs = tile;
  theirs.start.span.base = block.shared() + (tile.start.span.base - running().block->shared());
  return {gather(theirs, chunks, k), std::move(marks)};
}

void mma(const Product& product) { sparse_mma({product}); }
void wgmma(const Product& product) { sparse_wgmma({product}); }

void sparse_mma(const SparseProduct& given) {
  const Product& product = given.product;
  const int depth = stored_depth(given);
  Machine& machine = machine_of(running());
  Meeting& warp = warp_of(running());
  const int line = product.c.start.line;
  if (warp.members.size() != kWarpSize) throw Error(source_of(line), "mma.sync needs a whole warp");
  check_registers(product.a, product.m * depth, kWarpSize);
  check_registers(product.b, product.n * product.k, kWarpSize);
  check_registers(product.c, product.m * product.n, kWarpSize);
  SparseProduct request = given;
  if (!machine.meet(warp, kMma, &request, "the rest of the warp to multiply", line)) return;
  mark_sums(warp.members, marks_of(warp.members, &Product::a, product.m, depth),
            marks_of(warp.members, &Product::b, product.n, product.k));
  const Factor stored = gather(warp.members, &Product::a, product.m, depth);
  multiply(product, scatter(stored, gather_pattern(warp.members), product.a.format.bytes),
           gather(warp.members, &Product::b, product.n, product.k), accumulators_of(warp.members));
  machine.wake(warp.waiting);
}

void sparse_wgmma(const SparseProduct& given) {
  const Product& product = given.product;
  const int depth = stored_depth(given);
  const Thread& thread = running();
  Machine& machine = machine_of(thread);
  Warpgroup& group = group_of(thread);
  const std::span<const Thread> threads = group.meeting.members;
  const int line = product.c.start.line;
  const bool a_is_shared = product.a.start.span.space == Space::Shared;
  if (threads.size() != kGroupSize) throw Error(source_of(line), "wgmma needs a whole warpgroup");
  for (const Operand* tile : {&product.a, &product.b}) {
    if (tile->k_major || tile->format.bytes == 2) continue;
    throw Error(source_of(line), "wgmma cannot transpose elements of {} bytes", tile->format.bytes);
  }
  if (!a_is_shared) check_registers(product.a, product.m * depth, kGroupSize);
  check_registers(product.c, product.m * product.n, kGroupSize, product.accumulate ? Use::Read : Use::Write);
  SparseProduct request = given;
  if (!machine.meet(group.meeting, kWgmma, &request, "the rest of the warpgroup to multiply", line)) return;

  for (const Thread& other : threads) {
    const Product& theirs = request_of(other);
    if (theirs.b.start.offset != product.b.start.offset || theirs.accumulate != product.accumulate ||
        (a_is_shared && theirs.a.start.offset != product.a.start.offset)) {
      throw Error(source_of(line), "{} and {} disagree on the operands of a wgmma", describe(other), describe(thread));
    }
  }
  const Stamp stamp{kMatrix, thread.observer.group, open_group(thread, Queue::Matrix)};
  const std::vector<Chunk> a = a_is_shared ? chunks_of(product.a, product.m, depth) : std::vector<Chunk>();
  const std::vector<Chunk> b = chunks_of(product.b, product.n, product.k);
  const LineMarks rows = a_is_shared ? record_reads(*thread.block, product.a, a, threads, true, stamp)
                                     : marks_of(threads, &Product::a, product.m, depth);
  mark_sums(threads, rows, record_reads(*thread.block, product.b, b, threads, false, stamp));
  const Factor registers = a_is_shared ? Factor() : gather(threads, &Product::a, product.m, depth);
  const Pattern pattern = gather_pattern(threads);
  group.products.pending.push_back({stamp.time, product.b.start, [=, c = accumulators_of(threads)] {
                                      const Factor stored = a_is_shared ? gather(product.a, a, depth) : registers;
                                      multiply(product, scatter(stored, pattern, product.a.format.bytes),
                                               gather(product.b, b, product.k), c);
                                    }});
  machine.wake(group.meeting.waiting);
}

}  // namespace tegula::simulator
