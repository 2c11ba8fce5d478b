// The entries of Host, which prelude/interface.h describes, and the checks that they share.
#pragma once

#include "runtime/simulator/machine.h"

namespace tegula::simulator {

/// Tells apart the instructions that a Meeting may be for. Each named barrier has its own, from kNamedBarrier up.
enum Instruction : int {
  kSyncWarp,
  kShuffle,
  kElect,
  kSetRegisters,
  kMoveMatrices,
  kMma,
  kWgmma,
  kCommit,
  kTensorMemory,
  kNamedBarrier
};

inline Meeting& warp_of(const Thread& thread) { return thread.block->warps[thread.index / kWarpSize]; }
inline Meeting& wave_of(const Thread& thread, int size) {
  return size > kWarpSize ? thread.block->wide_waves[thread.index / kWideWaveSize] : warp_of(thread);
}
inline Warpgroup& group_of(const Thread& thread) { return thread.block->groups[thread.index / kGroupSize]; }
/// The time of the work that the thread adds to a queue now.
inline uint32_t open_group(const Thread& thread, Queue queue) { return thread.committed[static_cast<int>(queue)] + 1; }

// ---- memory.cpp

[[noreturn]] void reject(const Place& place, int bytes, int alignment);
/// The address of `bytes` at `place`, having checked that they are in range and aligned.
char* locate(const Place& place, int bytes, int alignment);
/// "a bulk store by thread 0 of block 2 reads `tile`".
std::string describe(const Access& access);
/// Checks and records an access by the running thread, or by its asynchronous work. A shared `place` is in the thread's
/// own block, and stands for the same address in `target`. A write may give the new bytes as `value`. A bulk load
/// counts on a barrier of `target`, or else of `counting`.
void record(Block& target, const Place& place, int bytes, Use use, const Stamp& stamp,
            std::span<const Observer* const> observers = {}, const void* value = nullptr,
            const Block* counting = nullptr);
void access(const Place& place, int bytes, Use use, const void* value, int halves);
/// `access` on behalf of another thread of the warp.
void access_as(Thread& thread, const Place& place, int bytes, Use use, const void* value, int halves = kWholeByte);
void after_atomic(const Place& place, bool acquires, bool releases, bool polls);
void lend(const Span& buffer);
char* shared_memory(long long offset, long long bytes, int line);
/// Where the hardware puts the byte at a shared-memory address, under a swizzle of 32, 64 or 128 bytes, or none (0).
int64_t swizzled(int64_t address, int swizzle_bytes);

// ---- global_memory.cpp

void access_global(Thread& thread, const Place& place, int bytes, const Access& access, bool rewrites);

// ---- barriers.cpp

unsigned long long shuffle(Exchange kind, unsigned long long value, int lane, int width, int line);
bool elect(int line);
bool meet_warp(void* request, void** requests, int line);
void sync_warp(int line);
void sync_wave(int line);
void reach_barrier(int wave_size, bool orders_tensors, int line);
void sync_team(int name, int threads, bool waits, int line);
void sync_grid(int line);
void set_registers(int from, int to, int line);
void init_barrier(const Place& place, int arrivals);
/// The barrier that `block` has at the address of `place`.
PhaseBarrier& phase_barrier(Block& block, const Place& place);
/// Counts bytes towards the current phase.
void deliver(PhaseBarrier& barrier, int64_t bytes);
void arrive(const Place& place, int bytes, bool counts);
void arrive_after_loads(const Place& place);
/// Counts the running thread at a barrier, which is that of `place` in some block.
void count_arrival(PhaseBarrier& barrier, const Place& place);
void await_phase(const Place& place, int parity);
void commit(Queue queue);
void wait(Queue queue, int pending);

// ---- clusters.cpp

/// The block of that rank in the running thread's cluster.
Block& peer(int rank, int line);
void arrive_in_cluster(bool releases, int line);
void wait_for_cluster(int line);
void arrive_at(const Place& barrier, int block);
void send(const Place& to, const void* value, int bytes, int block);

// ---- copies.cpp

/// A tensor map for one call. Axes run outermost first.
struct TensorMap {
  char* base;
  int element_bytes;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< In bytes.
  std::vector<int64_t> box;
  int swizzle_bytes;
  Span tensor;
  bool of_floats;
};

/// Throws for what the driver would refuse to encode.
TensorMap encode(const Artifact::TensorMap& map, const Span& tensor, std::span<const int64_t> symbols,
                 const Listing& listing);
void copy_async(const Place& to, const Place& from, int bytes, bool valid);
void move_matrices(const Place& registers, const Place& row, int count, bool transposed, bool stores);
void bulk_load(const Place& to, const Box& box, const Place& barrier);
void load_for_pair(const Place& to, const Box& box, const Place& barrier);
void multicast(const Place& to, const Box& box, const Place& barrier, int receivers);
void bulk_store(const Place& from, const Box& box);
void bulk_add(const Place& from, const Box& box);

// ---- products.cpp

void mma(const Product& product);
void wgmma(const Product& product);
void sparse_mma(const SparseProduct& product);
void sparse_wgmma(const SparseProduct& product);
/// A factor as `k` values for each row of A or column of B, and the highest mark in each of those, if any has one.
struct SharedFactor {
  std::vector<double> values;
  Marks marks;
};
/// Reads `block`'s copy of a tile, for a product that the running thread issues alone.
SharedFactor read_shared_factor(Block& block, const Operand& tile, int lines, int k, const Stamp& stamp);

// ---- tensor_memory.cpp and tensor_products.cpp

void allocate_tensor(const Place& slot, int columns, int blocks);
void free_tensor(unsigned address, int columns, int line);
void move_tensor(const Place& registers, unsigned address, int bits, int repeats, bool stores);
void order_tensor(TensorOrder step);
void tensor_product(const TensorProduct& product);
void arrive_after_products(const Place& barrier, bool in_pair);
void spread_scales(unsigned address, const Descriptor& rows, const Format& bytes, int blocks);

// ---- wave_products.cpp

void wave_product(const Product& product, int gfx);

}  // namespace tegula::simulator
