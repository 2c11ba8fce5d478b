#pragma once

#include <optional>
#include <span>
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

/// The accesses to each byte of a block's shared memory that a later one could still race with.
class History {
 public:
  explicit History(size_t bytes) : cells_(bytes), records_(1) {}

  /// Adds an access that each of `observers` must be entitled to. `rewrites` marks a write of what is there already,
  /// whose order does not matter. A race is returned in preference to an unwritten byte.
  std::optional<Hazard> add(const Access& access, int64_t address, int bytes,
                            std::span<const Observer* const> observers, bool rewrites = false);

 private:
  /// Indices into `records_`, each the newest of a list; 0 ends a list. Neighbouring bytes share lists.
  struct Cell {
    uint32_t writes = 0;  ///< Plain writes, all of the present value.
    uint32_t updates = 0;
    uint32_t reads = 0;
  };
  struct Record {
    Access access;
    uint32_t older;
  };

  const Access* first_conflict(uint32_t list, const Access& access, const Observer& observer) const;
  std::optional<Hazard> check_source(const Cell& cell, const Access& access, const Observer& observer) const;
  std::optional<Hazard> check(const Cell& cell, const Access& access, const Observer& observer) const;
  bool is_written(const Cell& cell, int buffer) const;
  uint32_t push(uint32_t list, const Access& access, const Observer& observer);
  void collect_garbage();

  static constexpr size_t kRecordsWorthCollecting = 1 << 20;

  std::vector<Cell> cells_;
  std::vector<Record> records_;
  size_t next_collection_ = kRecordsWorthCollecting;
};

}  // namespace tegula::simulator
