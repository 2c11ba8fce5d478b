#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/simulator/ordering.h"
#include "runtime/simulator/prelude/interface.h"

namespace tegula::simulator {

struct Access {
  Stamp stamp;
  Use use;
  int halves;
  int thread;  ///< Who made or started it.
  int buffer;  ///< As Span::origin.
  int line;
  int block;  ///< That of `thread`.

  bool operator==(const Access&) const = default;
};

struct Hazard {
  enum class Kind : uint8_t {
    Race,
    Unfenced,   ///< A bulk copy or matrix unit reads a plain write that no proxy fence followed.
    Unwritten,  ///< No `earlier` access.
  };
  Kind kind;
  int64_t address;
  Access earlier;
};

/// The accesses to each byte of a memory that a later one could still race with. Bytes that are not touched cost
/// nothing.
class History {
 public:
  /// Of a block's shared memory, or of global memory.
  explicit History(Space space) : is_global_(space == Space::Global), records_(kSettled + 1) {}

  /// Adds an access that each of `observers` must be entitled to. `rewrites` marks a write of what is there already,
  /// whose order does not matter. A race is returned in preference to an unwritten byte.
  std::optional<Hazard> add(const Access& access, int64_t address, int bytes,
                            std::span<const Observer* const> observers, bool rewrites = false);
  bool is_written(int64_t address, int buffer) const;
  /// Puts all accesses so far before all later ones, as the end of a launch does.
  void settle();

 private:
  /// Indices into `records_`, each the newest of a list; 0 ends a list. Neighbouring bytes share lists.
  struct Cell {
    uint32_t writes = 0;  ///< Plain writes, all of the present value.
    uint32_t updates = 0;
    uint32_t reads = 0;

    bool operator==(const Cell&) const = default;
  };
  /// A cell stands for 2^shift bytes: the most that every access to its page has kept together.
  struct Page {
    int shift = 0;
    std::vector<Cell> cells;
  };
  struct Record {
    Access access;
    uint32_t older;
    uint32_t length;  ///< Of the list that it starts.
  };

  Page& page_for(int64_t address, int bytes);
  std::optional<Hazard> change(Cell& cell, const Access& access, std::span<const Observer* const> observers,
                               bool rewrites);
  const Access* first_conflict(uint32_t list, const Access& access, const Observer& observer) const;
  bool is_fenced(const Access& write, const Access& reader, const Observer& observer) const;
  std::optional<Hazard> check_source(const Cell& cell, const Access& access, const Observer& observer) const;
  std::optional<Hazard> check(const Cell& cell, const Access& access, const Observer& observer) const;
  bool is_written(const Cell& cell, int buffer) const;
  uint32_t link(const Access& access, uint32_t older);
  uint32_t push(uint32_t list, const Access& access, const Observer& observer);
  void collect_garbage();

  static constexpr int64_t kPageBytes = 256;
  static constexpr uint32_t kSettled = 1;  ///< The record of a write by an earlier launch.
  static constexpr size_t kRecordsWorthCollecting = 1 << 20;

  bool is_global_;
  std::unordered_map<int64_t, Page> pages_;
  std::vector<Record> records_;
  size_t next_collection_ = kRecordsWorthCollecting;
};

}  // namespace tegula::simulator
