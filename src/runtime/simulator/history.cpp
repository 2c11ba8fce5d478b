#include "runtime/simulator/history.h"

namespace tegula::simulator {

static bool is_atomic(Use use) { return use >= Use::AtomicStore; }
static bool only_reads(Use use) { return use == Use::Read || use == Use::AtomicLoad; }
static bool only_writes(Use use) { return use == Use::Write || use == Use::AtomicStore; }

/// Whether `observer` may hand what `write` wrote to `reader`, as far as proxies go.
static bool is_fenced(const Access& write, const Access& reader, const Observer& observer) {
  const Stamp& stamp = write.stamp;
  if ((reader.stamp.role != kMatrix && reader.stamp.role != kStores) || stamp.role == kBarrier) return true;
  return observer.knows({stamp.role == kPlain ? kFencedPlain : kFencedLoads, stamp.agent, stamp.time});
}

const Access* History::first_conflict(uint32_t list, const Access& access, const Observer& observer) const {
  for (const Record* records = records_.data(); list != 0; list = records[list].older) {
    const Access& earlier = records[list].access;
    if ((earlier.halves & access.halves) == 0 || (is_atomic(earlier.use) && is_atomic(access.use))) continue;
    if (!observer.knows(earlier.stamp)) return &earlier;
  }
  return nullptr;
}

// The plain writes all left the same value, so it is enough to follow any one of them.
std::optional<Hazard> History::check_source(const Cell& cell, const Access& access, const Observer& observer) const {
  const Record* records = records_.data();
  const Access* unfenced = nullptr;
  for (uint32_t list = cell.writes; list != 0; list = records[list].older) {
    const Access& write = records[list].access;
    if (!observer.knows(write.stamp)) continue;
    if (is_fenced(write, access, observer)) return std::nullopt;
    unfenced = &write;
  }
  if (unfenced != nullptr) return Hazard{Hazard::Kind::Unfenced, 0, *unfenced};
  if (cell.writes != 0) return Hazard{Hazard::Kind::Race, 0, records[cell.writes].access};
  return std::nullopt;
}

std::optional<Hazard> History::check(const Cell& cell, const Access& access, const Observer& observer) const {
  const Access* rival = first_conflict(cell.updates, access, observer);
  if (!only_reads(access.use)) {
    if (rival == nullptr) rival = first_conflict(cell.reads, access, observer);
    if (rival == nullptr) rival = first_conflict(cell.writes, access, observer);
  }
  if (rival != nullptr) return Hazard{Hazard::Kind::Race, 0, *rival};
  if (!only_reads(access.use)) return std::nullopt;
  for (uint32_t list = cell.updates; list != 0; list = records_[list].older) {
    const Access& update = records_[list].access;
    if (!is_fenced(update, access, observer)) return Hazard{Hazard::Kind::Unfenced, 0, update};
  }
  return check_source(cell, access, observer);
}

// What another buffer left in the same bytes does not count.
bool History::is_written(const Cell& cell, int buffer) const {
  const uint32_t newest = cell.updates != 0 ? cell.updates : cell.writes;
  return newest != 0 && records_[newest].access.buffer == buffer;
}

// Whatever follows the new access also follows those that it follows, so they need not be kept.
uint32_t History::push(uint32_t list, const Access& access, const Observer& observer) {
  for (const Record* records = records_.data(); list != 0; list = records[list].older) {
    const Access& earlier = records[list].access;
    const bool same_queue = earlier.stamp.role == access.stamp.role && earlier.stamp.agent == access.stamp.agent;
    if (earlier.use != access.use || earlier.halves != access.halves) break;
    if (!same_queue && !observer.knows(earlier.stamp)) break;
  }
  records_.push_back({access, list});
  return records_.size() - 1;
}

std::optional<Hazard> History::add(const Access& access, int64_t address, int bytes,
                                   std::span<const Observer* const> observers, bool rewrites) {
  if (records_.size() > next_collection_) collect_garbage();
  std::optional<Hazard> unwritten;
  Cell* const cells = cells_.data() + address;
  for (int index = 0; index < bytes;) {
    const Cell before = cells[index];
    Cell after = before;
    const bool written = is_written(before, access.buffer);
    if (rewrites && written && before.updates == 0 && records_[before.writes].access.stamp.role == kPlain) {
      // An older write stays, since threads that follow only that one may read the value too.
      const Stamp newest = records_[before.writes].access.stamp;
      if (newest.agent != access.stamp.agent || newest.time != access.stamp.time) {
        records_.push_back({access, before.writes});
        after.writes = records_.size() - 1;
      }
    } else {
      for (const Observer* observer : observers) {
        std::optional<Hazard> hazard = check(before, access, *observer);
        if (!hazard) continue;
        hazard->address = address + index;
        return hazard;
      }
      if (!written && !only_writes(access.use) && !unwritten) {
        unwritten = Hazard{Hazard::Kind::Unwritten, address + index, {}};
      }
      const Observer& observer = *observers.front();
      if (access.use == Use::Write) {
        after = {push(0, access, observer), 0, 0};
      } else if (only_reads(access.use)) {
        after.reads = push(before.reads, access, observer);
      } else {
        after.updates = push(before.updates, access, observer);
      }
    }
    do {
      cells[index++] = after;
    } while (index < bytes && cells[index].writes == before.writes && cells[index].updates == before.updates &&
             cells[index].reads == before.reads);
  }
  return unwritten;
}

// A record is newer than all in its list, so one sweep down marks and one sweep up compacts.
void History::collect_garbage() {
  std::vector<uint32_t> moved(records_.size());
  for (const Cell& cell : cells_) moved[cell.writes] = moved[cell.updates] = moved[cell.reads] = 1;
  for (size_t index = records_.size() - 1; index > 0; index--) {
    if (moved[index] != 0) moved[records_[index].older] = 1;
  }
  moved[0] = 0;
  uint32_t kept = 1;
  for (size_t index = 1; index < records_.size(); index++) {
    if (moved[index] == 0) continue;
    records_[kept] = {records_[index].access, moved[records_[index].older]};
    moved[index] = kept++;
  }
  records_.resize(kept);
  for (Cell& cell : cells_) cell = {moved[cell.writes], moved[cell.updates], moved[cell.reads]};
  next_collection_ = 2 * records_.size() + kRecordsWorthCollecting;
}

}  // namespace tegula::simulator
