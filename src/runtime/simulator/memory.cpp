// Checks of accesses, and the reports of those that fail.
#include <cstring>

#include "runtime/simulator/services.h"

namespace tegula::simulator {

void reject(const Place& place, int bytes, int alignment) {
  const Thread& thread = running();
  const std::string name = machine_of(thread).grid.listing.name(place.span);
  if (place.offset < 0 || place.offset > place.span.bytes - bytes) {
    throw Error(source_of(place.line), "access out of range: {} touches bytes {} to {} of `{}`, which has {} bytes",
                describe(thread), place.offset, place.offset + bytes - 1, name, place.span.bytes);
  }
  throw Error(source_of(place.line),
              "misaligned access: {} touches {} bytes at byte {} of `{}`, whose address is not a multiple of {}",
              describe(thread), bytes, place.offset, name, alignment);
}

char* locate(const Place& place, int bytes, int alignment) {
  char* address = place.span.base + place.offset;
  if (place.offset < 0 || place.offset > place.span.bytes - bytes ||
      reinterpret_cast<uintptr_t>(address) % alignment != 0) {
    reject(place, bytes, alignment);
  }
  return address;
}

/// "a bulk store of thread 0 reads `tile`".
static std::string describe(const Access& access, const Block& block) {
  const Grid& grid = block.machine->grid;
  const Thread& thread = block.threads[access.thread];
  std::string who = describe(thread);
  switch (access.stamp.role) {
    case kLoads: who = "an asynchronous copy by " + who; break;
    case kStores: who = "a bulk store by " + who; break;
    case kBarrier: who = "a bulk load by " + who; break;
    case kMatrix: who = text("a matrix product of warpgroup {}", thread.index / kGroupSize); break;
    default: break;
  }
  const bool reads = access.use == Use::Read || access.use == Use::AtomicLoad;
  return text("{} {} `{}`", who, reads ? "reads" : "writes", grid.listing.name({.origin = access.buffer}));
}

static void report(const Hazard& hazard, const Access& access, int64_t byte, Block& block) {
  Machine& machine = *block.machine;
  const SourceLocation where = source_of(access.line);
  if (hazard.kind == Hazard::Kind::Unwritten) {
    Access read = access;
    read.use = Use::Read;
    machine.suspect(Error(where, "read of uninitialised shared memory: {} at byte {}, which nothing wrote",
                          describe(read, block), byte));
    return;
  }
  machine.drop_suspicion();
  const char* missing = hazard.kind == Hazard::Kind::Unfenced ? "proxy fence by the writer"
                        : hazard.earlier.stamp.role == kPlain ? "barrier"
                                                              : "wait for that to finish";
  const SourceLocation earlier = source_of(hazard.earlier.line);
  throw Error(where, "shared-memory race: {} at byte {}, after {}{}, with no {} in between", describe(access, block),
              byte, describe(hazard.earlier, block), earlier ? " at " + earlier.brief() : "", missing);
}

static void add(Block& target, const Place& place, int bytes, const Access& access,
                std::span<const Observer* const> observers, bool rewrites) {
  const int64_t address = running().block->address(place);
  if (const auto hazard = target.history->add(access, address, bytes, observers, rewrites)) {
    report(*hazard, access, place.offset + hazard->address - address, target);
  }
}

void record(Block& target, const Place& place, int bytes, Use use, const Stamp& stamp,
            std::span<const Observer* const> observers) {
  locate(place, bytes, 1);
  if (!target.history) return;
  const Observer* own = &running().observer;
  add(target, place, bytes, {stamp, use, kWholeByte, own->thread, place.span.origin, place.line},
      observers.empty() ? std::span(&own, 1) : observers, false);
}

void access_as(const Thread& thread, const Place& place, int bytes, Use use, const void* value, int halves) {
  if (!thread.block->history) return;
  const Observer* observer = &thread.observer;
  const bool rewrites = use == Use::Write && std::memcmp(place.span.base + place.offset, value, bytes) == 0;
  add(*thread.block, place, bytes, {observer->now(), use, halves, observer->thread, place.span.origin, place.line},
      {&observer, 1}, rewrites);
}

void access(const Place& place, int bytes, Use use, const void* value, int halves) {
  access_as(running(), place, bytes, use, value, halves);
}

void after_atomic(const Place& place, bool acquires, bool releases, bool polls) {
  Thread& thread = running();
  Machine& machine = machine_of(thread);
  if (machine.grid.checked && (acquires || releases)) {
    Gathering& flag = thread.block->flags[place.span.base + place.offset];
    if (acquires) flag.teach(thread.observer);
    if (releases) {
      flag.add(thread.observer);
      flag.publish();
    }
  }
  if (polls) {
    machine.poll(place);
  } else {
    machine.note_progress();
  }
}

char* shared_memory(long long offset, long long bytes, int line) {
  const Thread& thread = running();
  const Grid& grid = machine_of(thread).grid;
  if (offset < 0 || offset + bytes > grid.launch.shared_bytes) {
    throw Error(source_of(line), "access out of range: `{}` takes bytes {} to {} of a shared memory of {} bytes",
                grid.listing.name({.origin = line}), offset, offset + bytes - 1, grid.launch.shared_bytes);
  }
  return thread.block->shared() + offset;
}

int64_t swizzled(int64_t address, int swizzle_bytes) {
  return swizzle_bytes == 0 ? address : address ^ (address / 128 % (swizzle_bytes / 16) * 16);
}

}  // namespace tegula::simulator
