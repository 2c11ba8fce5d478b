// Blackwell's tensor memory: its cells, and the rules that order accesses to them. It follows the PTX ISA, and on
// purpose shares nothing with the compiler's own tables.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/simulator/machine.h"

namespace tegula::simulator {

/// One instruction's use of some cells.
struct TensorAccess {
  enum class Kind : uint8_t { Load, Store, Product, Free };
  Kind kind;
  int block;
  int thread;  ///< A warp's first lane stands for it.
  int line;
  /// What another thread must know of before it may follow this. A product has it from the start. A load or store gets
  /// it at the first fence after its wait.
  std::optional<Stamp> done;
  bool is_awaited = false;
  uint64_t chain = 0;  ///< Products of one thread that agree in this, which is not 0, run in order on these cells.
};

class TensorMemory {
 public:
  static constexpr int kLanes = 128;
  static constexpr int kColumns = 512;
  /// The fewest lanes that an instruction touches together.
  static constexpr int kBandLanes = 16;

  struct Cell {
    uint32_t bits = UINT32_MAX;
    Mark mark = kUnwritten;
  };
  /// What a load has read, on its way to a thread's registers.
  struct Delivery {
    Place registers;
    std::vector<Cell> cells;
  };
  struct PerThread {
    Observer fenced;  ///< What it knew at its last tcgen05.fence::after_thread_sync.
    uint32_t commits = 0;
    std::vector<Delivery> deliveries;
    std::vector<std::shared_ptr<TensorAccess>> unfenced;
  };

  static TensorMemory& in(Block& block);
  static TensorMemory& current() { return in(*running().block); }

  PerThread& of(const Thread& thread) { return threads_[thread.index]; }
  Cell* lane(int index) { return &cells_[static_cast<size_t>(index) * kColumns]; }

  /// Returns the first column.
  int allocate(int columns, int blocks, int line);
  /// How many blocks share each product.
  int blocks() const { return blocks_; }
  void free(int column, int columns, std::span<const Thread> warp, int line);
  /// Checks that `threads` may now make `access` to these columns of the band that starts at `first_lane`, and notes
  /// it.
  void touch(const std::shared_ptr<TensorAccess>& access, bool writes, int first_lane, int column, int columns,
             std::span<const Thread> threads);
  /// Throws if the block still holds any.
  void check_freed(const Block& block) const;

 private:
  struct Uses {
    std::shared_ptr<TensorAccess> write;
    std::vector<std::shared_ptr<TensorAccess>> reads;
  };
  void require_order(const TensorAccess& earlier, const TensorAccess& later, int lane, int column,
                     std::span<const Thread> threads);

  std::vector<Cell> cells_ = std::vector<Cell>(size_t{kLanes} * kColumns);
  std::vector<Uses> uses_ = std::vector<Uses>(size_t{kLanes} / kBandLanes * kColumns);
  std::vector<PerThread> threads_;
  int held_columns_ = 0;  ///< The last ones, so that code which takes its first column to be 0 fails.
  int allocated_at_ = 0;
  int blocks_ = 1;
};

/// The two halves of an address.
struct TensorAddress {
  int lane, column;
  explicit TensorAddress(uint32_t bits) : lane(static_cast<int>(bits >> 16)), column(static_cast<int>(bits & 0xffff)) {}
};

/// The mark that a read at `line` carries off from a cell with this one.
Mark mark_of_cell(Mark mark, int line);

}  // namespace tegula::simulator
