// cp.async, ldmatrix and stmatrix, and bulk tensor copies (TMA).
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "runtime/simulator/marks.h"
#include "support/integers.h"

namespace tegula::simulator {

constexpr int kChunkBytes = 16;

void copy_async(const Place& to, const Place& from, int bytes, bool valid) {
  Thread& thread = running();
  char* target = locate(to, bytes, bytes);
  const char* source = valid ? locate(from, bytes, bytes) : nullptr;
  const uint32_t time = open_group(thread, Queue::Loads);
  const Stamp stamp{kLoads, thread.observer.thread, time};
  if (valid) record(*thread.block, from, bytes, Use::Read, stamp);
  record(*thread.block, to, bytes, Use::Write, stamp);
  thread.loads.pending.push_back({time, to, [=] {
                                    static constexpr char kZeros[kChunkBytes] = {};
                                    std::memcpy(target, source != nullptr ? source : kZeros, bytes);
                                  }});
}

// ---- Matrices of 8 x 8 16-bit elements. Lane 8 m + r names row r of matrix m. Register m of lane l holds elements
// 2 (l % 4) and the next of row l / 4, or of that column if transposed.

namespace {
struct MatrixRequest {
  char* registers;
  Mark* marks;  ///< Null unless the kernel is checked.
  const Place* row;
};
}  // namespace

void move_matrices(const Place& registers, const Place& row, int count, bool transposed, bool stores) {
  Machine& machine = machine_of(running());
  Meeting& warp = warp_of(running());
  if (warp.members.size() != kWarpSize) throw Error(source_of(row.line), "a matrix copy needs a whole warp");
  const bool checked = machine.grid.checked;
  MatrixRequest request{locate(registers, 4 * count, 4), checked ? marks_at(*running().block, registers) : nullptr,
                        &row};
  if (checked && stores) mark_as_read(running(), registers, 4 * count);
  use_marks(running());
  if (running().lane() < 8 * count) locate(row, kChunkBytes, kChunkBytes);
  if (!machine.meet(warp, kMoveMatrices, &request, "the rest of the warp to copy matrices", row.line)) return;

  const MatrixRequest* requests[kWarpSize];
  for (Thread& lane : warp.members) requests[lane.lane()] = static_cast<const MatrixRequest*>(lane.request);
  for (int owner = 0; owner < 8 * count; owner++) {
    const Place& place = *requests[owner]->row;
    char* shared = place.span.base + place.offset;
    Thread& lane = warp.members[owner];
    uint16_t elements[8];
    std::array<Mark, kChunkBytes> marks{};
    std::memcpy(elements, shared, kChunkBytes);
    if (!stores) {
      access_as(lane, place, kChunkBytes, Use::Read, nullptr);
      std::ranges::copy(std::exchange(lane.carried, {}), marks.begin());
    }
    const auto exchange = [&](void* in_row, void* held) {
      std::memcpy(stores ? in_row : held, stores ? held : in_row, 2);
    };
    for (int column = 0; column < 8; column++) {
      const int across = transposed ? column : owner % 8;
      const int along = transposed ? owner % 8 : column;
      const MatrixRequest& holder = *requests[4 * across + along / 2];
      const int byte = 4 * (owner / 8) + 2 * (along % 2);
      exchange(&elements[column], holder.registers + byte);
      if (checked) exchange(&marks[2 * column], holder.marks + byte);
    }
    if (!stores) continue;
    carry(lane, marks, place.line);
    access_as(lane, place, kChunkBytes, Use::Write, elements);
    std::memcpy(shared, elements, kChunkBytes);
  }
  machine.wake(warp.waiting);
}

// ---- Bulk copies.

/// Why the driver would refuse the map, or null.
static const char* objection_to(const TensorMap& map) {
  const int64_t row_bytes = map.box.back() * map.element_bytes;
  if (map.shape.size() > 5) return "it has more than 5 axes";
  if (reinterpret_cast<uintptr_t>(map.base) % kChunkBytes != 0) return "its address is not a multiple of 16";
  if (row_bytes % kChunkBytes != 0) return "a row of the box is not a multiple of 16 bytes";
  if (map.swizzle_bytes != 0 && row_bytes > map.swizzle_bytes) return "a row of the box is wider than the swizzle";
  if (volume(map.box) * map.element_bytes >= 256 << 10) return "the box is too large";
  for (size_t axis = 0; axis < map.shape.size(); axis++) {
    const int64_t stride = map.strides[axis];
    if (map.shape[axis] < 1 || map.shape[axis] > 1LL << 32) return "an extent is not between 1 and 2^32";
    if (map.box[axis] < 1 || map.box[axis] > 256) return "a side of the box is not between 1 and 256";
    if (axis + 1 == map.shape.size()) break;
    if (stride % kChunkBytes != 0 || stride < 0 || stride >= 1LL << 40) {
      return "a stride is not a multiple of 16 bytes below 2^40";
    }
  }
  return nullptr;
}

TensorMap encode(const Artifact::TensorMap& map, const Span& tensor, std::span<const int64_t> symbols,
                 const Listing& listing) {
  TensorMap encoded{tensor.base, map.element_bytes, {}, {}, map.box, map.swizzle_bytes, tensor, map.of_floats};
  for (const Formula& extent : map.shape) encoded.shape.push_back(extent.evaluate(symbols));
  for (const Formula& stride : map.strides) encoded.strides.push_back(stride.evaluate(symbols) * map.element_bytes);
  if (const char* objection = objection_to(encoded)) {
    throw Error({}, "`{}` cannot be described for bulk copies: {}", listing.name(tensor), objection);
  }
  return encoded;
}

namespace {
/// 16 bytes of a box.
struct Piece {
  int64_t shared;  ///< From the start of the buffer.
  char* global;
  int inside;  ///< How many of them the tensor has.
};
}  // namespace

static std::vector<Piece> pieces_of(const Place& shared, const Box& box, bool stores) {
  const Thread& thread = running();
  const auto& map = *static_cast<const TensorMap*>(box.map);
  const int last = box.rank - 1;
  const int64_t start = thread.block->address(shared);
  const int64_t first_byte = int64_t{box.corner[last]} * map.element_bytes;
  const Listing& listing = machine_of(thread).grid.listing;
  if (start % 128 != 0) reject(shared, kChunkBytes, 128);
  if (first_byte % kChunkBytes != 0) {
    throw Error(source_of(shared.line), "misaligned access: a bulk copy starts {} bytes into a row of `{}`", first_byte,
                listing.name(map.tensor));
  }
  if (stores && *std::min_element(box.corner, box.corner + box.rank) < 0) {
    throw Error(source_of(shared.line), "access out of range: a bulk store starts at a negative index of `{}`",
                listing.name(map.tensor));
  }

  const int64_t row_bytes = map.box[last] * map.element_bytes;
  const int64_t width = map.shape[last] * map.element_bytes;
  const int64_t pitch = map.swizzle_bytes != 0 ? map.swizzle_bytes : row_bytes;
  std::vector<Piece> pieces;
  for (int64_t row = 0, rows = volume(map.box) / map.box[last]; row < rows; row++) {
    bool present = true;
    int64_t offset = 0;
    for (int64_t axis = last - 1, rest = row; axis >= 0; rest /= map.box[axis--]) {
      const int64_t index = box.corner[axis] + rest % map.box[axis];
      present = present && index >= 0 && index < map.shape[axis];
      if (present) offset += index * map.strides[axis];
    }
    for (int64_t byte = 0; byte < row_bytes; byte += kChunkBytes) {
      const int64_t column = first_byte + byte;
      int inside = present && column >= 0 ? static_cast<int>(std::clamp<int64_t>(width - column, 0, kChunkBytes)) : 0;
      if (stores && inside != 0) inside = kChunkBytes;  // The hardware clips a store's rows only at 16 bytes.
      char* global = inside != 0 ? locate({map.tensor, offset + column, shared.line}, inside, 1) : nullptr;
      pieces.push_back(
          {swizzled(start + row * pitch + byte, map.swizzle_bytes) - start + shared.offset, global, inside});
    }
  }
  return pieces;
}

static Place in_tensor(const Piece& piece, const Box& box, int line) {
  const Span& tensor = static_cast<const TensorMap*>(box.map)->tensor;
  return {tensor, piece.global - tensor.base, line};
}

// The bytes are counted at once, so phases end as early as they could. The data arrive as late as they could.
static void load_into(Block& block, Block& counting, const Place& to, const Box& box, const Place& barrier) {
  char* const buffer = block.shared() + (to.span.base - running().block->shared());
  const std::vector<Piece> pieces = pieces_of(to, box, false);
  PhaseBarrier& counter = phase_barrier(counting, barrier);
  const Stamp stamp{kBarrier, counter.number, counter.completed + 1};
  for (const Piece& piece : pieces) {
    if (piece.inside != 0) record(counting, in_tensor(piece, box, to.line), piece.inside, Use::Read, stamp);
    record(block, {to.span, piece.shared, to.line}, kChunkBytes, Use::Write, stamp, {}, nullptr, &counting);
  }
  counter.loads.pending.push_back({stamp.time, to, [pieces, buffer] {
                                     for (const Piece& piece : pieces) {
                                       std::memset(buffer + piece.shared, 0, kChunkBytes);
                                       std::copy_n(piece.global, piece.inside, buffer + piece.shared);
                                     }
                                   }});
  deliver(counter, std::ssize(pieces) * kChunkBytes);
}

void bulk_load(const Place& to, const Box& box, const Place& barrier) {
  load_into(*running().block, *running().block, to, box, barrier);
}

void load_for_pair(const Place& to, const Box& box, const Place& barrier) {
  Block& own = *running().block;
  load_into(own, peer(own.rank() & ~1, to.line), to, box, barrier);
}

void multicast(const Place& to, const Box& box, const Place& barrier, int receivers) {
  for (int rank = 0; receivers >> rank != 0; rank++) {
    if ((receivers >> rank & 1) != 0) load_into(peer(rank, to.line), peer(rank, to.line), to, box, barrier);
  }
}

static void add_floats(char* sums, const char* terms) {
  for (size_t byte = 0; byte < kChunkBytes; byte += sizeof(float)) {
    float term = 0;
    std::memcpy(&term, terms + byte, sizeof(float));
    auto* bits = reinterpret_cast<uint32_t*>(sums + byte);
    const auto with_term = [&](uint32_t old) { return std::bit_cast<uint32_t>(std::bit_cast<float>(old) + term); };
    for (uint32_t old = 0;
         !__atomic_compare_exchange_n(bits, &old, with_term(old), true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);) {
    }
  }
}

static void send_box(const Place& from, const Box& box, bool adds) {
  Thread& thread = running();
  std::vector<Piece> pieces = pieces_of(from, box, true);
  std::erase_if(pieces, [](const Piece& piece) { return piece.inside == 0; });
  const Stamp stamp{kStores, thread.observer.thread, open_group(thread, Queue::Stores)};
  for (const Piece& piece : pieces) {
    record(*thread.block, {from.span, piece.shared, from.line}, kChunkBytes, Use::Read, stamp);
    record(*thread.block, in_tensor(piece, box, from.line), kChunkBytes, adds ? Use::AtomicUpdate : Use::Write, stamp,
           {}, from.span.base + piece.shared);
  }
  thread.stores.pending.push_back({stamp.time, from, [pieces, adds, buffer = from.span.base] {
                                     for (const Piece& piece : pieces) {
                                       if (adds) {
                                         add_floats(piece.global, buffer + piece.shared);
                                       } else {
                                         std::memcpy(piece.global, buffer + piece.shared, kChunkBytes);
                                       }
                                     }
                                   }});
}

void bulk_store(const Place& from, const Box& box) { send_box(from, box, false); }

void bulk_add(const Place& from, const Box& box) {
  if (!static_cast<const TensorMap*>(box.map)->of_floats)
    throw Error(source_of(from.line), "a bulk sum of floats uses a tensor map of integers");
  send_box(from, box, true);
}

}  // namespace tegula::simulator
