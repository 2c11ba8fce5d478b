#include "runtime/simulator/history.h"

#include <algorithm>
#include <bit>

namespace tegula::simulator {

/// Any number of threads may read or update one global address, so only this many of them are remembered.
constexpr uint32_t kLongestGlobalList = 16;

static bool is_atomic(Use use) { return use >= Use::AtomicStore; }
static bool only_reads(Use use) { return use == Use::Read || use == Use::AtomicLoad; }
static bool only_writes(Use use) { return use == Use::Write || use == Use::AtomicStore; }

/// Whether `observer` may hand what `write` wrote to `reader`, as far as proxies go.
bool History::is_fenced(const Access& write, const Access& reader, const Observer& observer) const {
  const Stamp& stamp = write.stamp;
  if (is_global_ || (reader.stamp.role != kMatrix && reader.stamp.role != kStores) || stamp.role == kBarrier)
    return true;
  return observer.knows(write.block, {stamp.role == kPlain ? kFencedPlain : kFencedLoads, stamp.agent, stamp.time});
}

const Access* History::first_conflict(uint32_t list, const Access& access, const Observer& observer) const {
  for (const Record* records = records_.data(); list != 0; list = records[list].older) {
    const Access& earlier = records[list].access;
    if ((earlier.halves & access.halves) == 0 || (is_atomic(earlier.use) && is_atomic(access.use))) continue;
    if (!observer.knows(earlier.block, earlier.stamp)) return &earlier;
  }
  return nullptr;
}

// The plain writes all left the same value, so it is enough to follow any one of them.
std::optional<Hazard> History::check_source(const Cell& cell, const Access& access, const Observer& observer) const {
  const Record* records = records_.data();
  const Access* unfenced = nullptr;
  for (uint32_t list = cell.writes; list != 0; list = records[list].older) {
    const Access& write = records[list].access;
    if (!observer.knows(write.block, write.stamp)) continue;
    if (is_fenced(write, access, observer)) return std::nullopt;
    unfenced = &write;
  }
  if (unfenced != nullptr) return Hazard{Hazard::Kind::Unfenced, 0, *unfenced};
  if (cell.writes != 0) return Hazard{Hazard::Kind::Race, 0, records[cell.writes].access};
  return std::nullopt;
}

std::optional<Hazard> History::check(const Cell& cell, const Access& access, const Observer& observer) const {
  const Access* rival = is_atomic(access.use) ? nullptr : first_conflict(cell.updates, access, observer);
  if (!only_reads(access.use)) {
    if (rival == nullptr) rival = first_conflict(cell.reads, access, observer);
    if (rival == nullptr) rival = first_conflict(cell.writes, access, observer);
  }
  if (rival != nullptr) return Hazard{Hazard::Kind::Race, 0, *rival};
  if (!only_reads(access.use)) return std::nullopt;
  for (uint32_t list = access.stamp.role == kPlain ? 0 : cell.updates; list != 0; list = records_[list].older) {
    const Access& update = records_[list].access;
    if (!is_fenced(update, access, observer)) return Hazard{Hazard::Kind::Unfenced, 0, update};
  }
  return check_source(cell, access, observer);
}

// What another buffer left in the same bytes of shared memory does not count.
bool History::is_written(const Cell& cell, int buffer) const {
  const uint32_t newest = cell.updates != 0 ? cell.updates : cell.writes;
  return newest != 0 && (is_global_ || records_[newest].access.buffer == buffer);
}

bool History::is_written(int64_t address, int buffer) const {
  const auto page = pages_.find(address / kPageBytes);
  return page != pages_.end() && is_written(page->second.cells[address % kPageBytes >> page->second.shift], buffer);
}

// A thread makes the same access to many bytes in a row, and they share one record.
uint32_t History::link(const Access& access, uint32_t older) {
  if (records_.back().older != older || records_.back().access != access) {
    records_.push_back({access, older, records_[older].length + 1});
  }
  return records_.size() - 1;
}

// Whatever follows the new access also follows those that it follows, so they need not be kept.
uint32_t History::push(uint32_t list, const Access& access, const Observer& observer) {
  const Record* records = records_.data();
  for (; list != 0; list = records[list].older) {
    const Access& earlier = records[list].access;
    const bool same_queue = earlier.block == access.block && earlier.stamp.role == access.stamp.role &&
                            earlier.stamp.agent == access.stamp.agent;
    if (earlier.use != access.use || earlier.halves != access.halves) break;
    if (!same_queue && !observer.knows(earlier.block, earlier.stamp)) break;
  }
  if (is_global_ && records[list].length > 1) {
    // The first and the last of a block's threads stand for those between.
    const Record& newest = records[list];
    const bool is_between = newest.access.block == access.block && records[newest.older].access.block == access.block;
    if (is_between || newest.length >= kLongestGlobalList) list = newest.older;
  }
  return link(access, list);
}

std::optional<Hazard> History::change(Cell& cell, const Access& access, std::span<const Observer* const> observers,
                                      bool rewrites) {
  const bool written = is_written(cell, access.buffer);
  const Access& newest = records_[cell.writes].access;
  if (rewrites && written && cell.updates == 0 && (newest.stamp.role == kPlain || newest.stamp.role == kStores)) {
    // An older write stays, since threads that follow only that one may read the value too.
    if (newest.block != access.block || newest.stamp != access.stamp) cell.writes = link(access, cell.writes);
    return std::nullopt;
  }
  for (const Observer* observer : observers) {
    if (std::optional<Hazard> hazard = check(cell, access, *observer)) return hazard;
  }
  if (access.use == Use::Write) {
    cell = {link(access, 0), 0, 0};
  } else if (only_reads(access.use)) {
    cell.reads = push(cell.reads, access, *observers.front());
  } else {
    cell.updates = push(cell.updates, access, *observers.front());
  }
  if (written || only_writes(access.use)) return std::nullopt;
  return Hazard{Hazard::Kind::Unwritten, 0, {}};
}

History::Page& History::page_for(int64_t address, int bytes) {
  const int shift = std::countr_zero(static_cast<uint64_t>(address | bytes));
  Page& page = pages_[address / kPageBytes];
  if (page.cells.empty() || shift < page.shift) {
    std::vector<Cell> finer(kPageBytes >> shift);
    for (size_t index = 0; index < finer.size() && !page.cells.empty(); index++) {
      finer[index] = page.cells[index >> (page.shift - shift)];
    }
    page = {shift, std::move(finer)};
  }
  return page;
}

std::optional<Hazard> History::add(const Access& access, int64_t address, int bytes,
                                   std::span<const Observer* const> observers, bool rewrites) {
  if (records_.size() > next_collection_) collect_garbage();
  std::optional<Hazard> unwritten;
  for (const int64_t end = address + bytes; address < end;) {
    const int64_t page_end = std::min(end, (address / kPageBytes + 1) * kPageBytes);
    Page& page = page_for(address, static_cast<int>(page_end - address));
    Cell* cell = page.cells.data() + (address % kPageBytes >> page.shift);
    const Cell before = *cell;
    Cell after = before;
    if (std::optional<Hazard> hazard = change(after, access, observers, rewrites)) {
      hazard->address = address;
      if (hazard->kind != Hazard::Kind::Unwritten) return hazard;
      if (!unwritten) unwritten = hazard;
    }
    for (; address < page_end && *cell == before; address += 1 << page.shift) *cell++ = after;
  }
  return unwritten;
}

void History::settle() {
  for (auto& [number, page] : pages_) {
    for (Cell& cell : page.cells) cell = {cell.writes != 0 || cell.updates != 0 ? kSettled : 0, 0, 0};
  }
  records_.resize(kSettled + 1);
}

// A record is newer than all in its list, so one sweep down marks and one sweep up compacts.
void History::collect_garbage() {
  std::vector<uint32_t> moved(records_.size());
  moved[kSettled] = 1;
  size_t cells = 0;
  for (const auto& [number, page] : pages_) {
    for (const Cell& cell : page.cells) moved[cell.writes] = moved[cell.updates] = moved[cell.reads] = 1;
    cells += page.cells.size();
  }
  for (size_t index = records_.size() - 1; index > 0; index--) {
    if (moved[index] != 0) moved[records_[index].older] = 1;
  }
  moved[0] = 0;
  uint32_t kept = 1;
  for (size_t index = 1; index < records_.size(); index++) {
    if (moved[index] == 0) continue;
    records_[kept] = records_[index];
    records_[kept].older = moved[records_[kept].older];
    moved[index] = kept++;
  }
  records_.resize(kept);
  for (auto& [number, page] : pages_) {
    for (Cell& cell : page.cells) cell = {moved[cell.writes], moved[cell.updates], moved[cell.reads]};
  }
  next_collection_ = 2 * records_.size() + cells / 4 + kRecordsWorthCollecting;
}

}  // namespace tegula::simulator
